"""`deploykit.bench`."""

import logging
import os
from collections.abc import Sequence

import numpy as np

from deploykit.api.data import open_for_bundle
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets.python_data import Data
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import Device, hardware
from deploykit.errors import UsageError
from deploykit.runtime.bench.bench import Benchmark, time_network, usable_engines
from deploykit.runtime.bench.file_to_answer import time_file_to_answer
from deploykit.runtime.bench.tune import tune as search
from deploykit.runtime.engines.registry import devices, open_runtime
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_MAX_INPUTS = 1000


def bench(
    bundle: str | os.PathLike[str],
    data: Data | None = None,
    *,
    tune: bool = False,
    runtime: str = "auto",
    frontend: str = "auto",
    device: str = "auto",
    batch_size: int | Sequence[int] | None = None,
    seconds: float = 1,
) -> Benchmark:
    """Measures a bundle's speed, latency, cold start and memory on this machine.

    Args:
        data: Your own photos or videos. Default: the bundle's synthetic photos.
        tune: First find and store the best settings, which `auto` then uses.
        runtime: Measure only this one. Default: each that is usable.
        bundle, frontend, device: As for `Predictor`.
        batch_size: Default: 1 and 8, and on a GPU also the largest.
        seconds: How long each measurement lasts.

    Example:
        >>> bench("bundle", "photos/").whole.per_second
    """
    if not 0.01 <= seconds <= 3600:
        raise UsageError(f"{flag('seconds')} must be from 0.01 to 3600, not {seconds}.")
    opened = Bundle.open(bundle)
    dataset = None if data is None else open_for_bundle(data, opened.manifest, labelled=False, limit=_MAX_INPUTS)
    sizes = _batch_sizes(batch_size, opened.manifest.input.max_batch, device)
    tuned = search(opened, runtime, device, seconds) if tune else None
    pixels, unusable = Probes.of(opened).pixels, dict[str, str]()
    engines = usable_engines(opened, runtime, device, unusable)
    rows = tuple(time_network(engine, pixels, size, seconds) for engine in engines for size in sizes)
    log.info("Timing the whole way.")
    engine = open_runtime(opened, runtime, device)
    whole = time_file_to_answer(opened, engine, dataset, frontend, seconds)
    return Benchmark(hardware(engine.device), cores(), rows, whole, unusable, tuned)


def _batch_sizes(given: int | Sequence[int] | None, largest: int, device: str) -> Sequence[int]:
    sizes = [] if given is None else np.ravel(given).tolist()
    if not sizes:
        usual = {1, min(8, largest)}
        if devices(Device.parse(device))[0].kind == "cuda":
            usual.add(largest)
        return sorted(usual)
    if min(sizes) < 1:
        raise UsageError(f"{flag('batch_size')} must be at least 1, not {min(sizes)}.")
    if max(sizes) > largest:
        raise UsageError(f"This bundle takes batches of up to {largest}; export it with a larger {flag('max_batch')}.")
    return sizes
