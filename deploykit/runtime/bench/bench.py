"""`deploykit bench`: what a bundle costs on this machine."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np

from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import Pixels
from deploykit.common.host.machine import Device
from deploykit.errors import GateError, UnavailableError
from deploykit.runtime.bench.file_to_answer import FileToAnswer
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.fastest import filled, network_rate
from deploykit.runtime.engines.registry import BEST_FIRST, devices, load, open_runtime
from deploykit.runtime.engines.tuning import Tuning

log = logging.getLogger(__name__)

_MIN_CALLS = 5


@dataclass(frozen=True)
class NetworkRow:
    """The speed of the network alone. Throughput is with every stream busy; latency is of one batch at a time."""

    runtime: str
    """Such as `openvino`."""
    device: str
    """Such as `cpu` or `cuda:0`."""
    precision: str
    """Such as `int8`."""
    batch_size: int
    """The inputs of one call."""
    per_second: float
    """Inputs a second."""
    p50_ms: float
    """The median time of one call."""
    p99_ms: float
    """Its 99th percentile."""
    calls: int
    """How many calls were timed for these two."""


@dataclass(frozen=True)
class Benchmark:
    """What `bench` measured."""

    hardware: str
    """The CPU or the GPU, with its features or its CUDA version."""
    cores: int
    """How many CPU cores this process may use."""
    network: tuple[NetworkRow, ...]
    """A row for each runtime and batch size."""
    whole: FileToAnswer
    """The way from a file to its answer."""
    unusable: Mapping[str, str]
    """For each runtime that was passed over, the reason."""
    tuned: Mapping[str, Tuning] | None = None
    """With `tune`, the settings that were stored for each runtime, the fastest first."""

    def to_dict(self) -> dict[str, object]:
        """Returns what `bench --json` prints."""
        report = asdict(self)
        if self.tuned is None:
            del report["tuned"]
        return report | {"network": list(report["network"])}


def usable_engines(bundle: Bundle, runtime: str, device: str, unusable: dict[str, str]) -> Iterator[Runtime]:
    """Yields each runtime that passes its self-check, on the device that `predict` would take.

    For each of the others, it records the reason in `unusable`.
    """
    if runtime != "auto":
        yield open_runtime(bundle, runtime, device)
        return
    place = devices(Device.parse(device))[0]
    for kind in BEST_FIRST[place.kind]:
        try:
            yield open_runtime(bundle, kind.name, str(place))
        except (UnavailableError, GateError) as error:
            unusable[kind.name] = str(error)


def time_network(usual: Runtime, pixels: Pixels, batch_size: int, seconds: float) -> NetworkRow:
    """Measures an engine's throughput and latency, after loading it anew if it is tuned for another batch size."""
    log.info("Timing %s with batches of %d.", usual.name, batch_size)
    engine, batch = usual, filled(pixels, batch_size)
    if batch_size != usual.batch_size:
        engine = load(type(usual), usual.graph, usual.device, replace(usual.tuning, batch_size=batch_size))
    rate = network_rate(engine, batch, seconds)  # which also warms the engine up
    times: list[float] = []
    while len(times) < _MIN_CALLS or sum(times) < seconds:
        start = time.perf_counter()
        engine.run(batch)
        times.append(time.perf_counter() - start)
    p50, p99 = (1000 * np.percentile(times, (50, 99))).tolist()
    return NetworkRow(engine.name, str(engine.device), engine.precision, len(batch), rate, p50, p99, len(times))
