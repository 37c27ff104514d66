"""`deploykit bench`: what a bundle costs on this machine."""

import logging
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from deploykit.bundle.probes import Probes
from deploykit.bundle.reader import Bundle
from deploykit.core.inputs import Pixels
from deploykit.datasets.dataset import Dataset
from deploykit.errors import DeploykitError, GateError, InputError, UnavailableError
from deploykit.host.cpu import cores
from deploykit.host.machine import Device, hardware
from deploykit.inference.streaming import AtRest
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.resize import Picture, fit
from deploykit.media.source import Source
from deploykit.predictor import Predictor
from deploykit.profiling.timing import filled, network_rate
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.registry import RUNTIMES, devices, load, open_runtime, runtime_named

log = logging.getLogger(__name__)

_LEAST_CALLS = 5
_MOST_INPUTS = 200
_FIRST_ANSWER = """
import sys, deploykit, deploykit.host.memory
deploykit.Predictor(sys.argv[1], runtime=sys.argv[2], frontend=sys.argv[3], device=sys.argv[4]).predict(sys.argv[5])
print(deploykit.host.memory.peak_memory_bytes() or 0)
"""


@dataclass(frozen=True)
class NetworkRow:
    """The network alone. Throughput has every stream busy; latency is of one batch at a time."""

    runtime: str
    device: str
    precision: str
    batch_size: int
    per_second: float
    p50_ms: float
    p99_ms: float
    calls: int
    """Behind the percentiles."""


@dataclass(frozen=True)
class FileToAnswer:
    """From file to answer, with what `predict` would choose. The three parts are for one input, one after another."""

    runtime: str
    frontend: str
    inputs: str
    per_second: float
    decode_ms: float
    resize_ms: float
    network_ms: float
    cold_start_seconds: float
    peak_memory_mb: float | None


@dataclass(frozen=True)
class Bench:
    hardware: str
    cores: int
    network: list[NetworkRow]
    whole: FileToAnswer
    unusable: dict[str, str]


def usable_engines(bundle: Bundle, runtime: str, device: str, unusable: dict[str, str]) -> Iterator[Runtime]:
    """Each that passes its self-check, on the device that `predict` would take. `unusable` gets the others."""
    if runtime != "auto":
        yield open_runtime(bundle, runtime_named(runtime).name, device)
        return
    place = devices(Device.parse(device))[0]
    for name in (name for name, kind in RUNTIMES.items() if place.kind in kind.takes):
        try:
            yield open_runtime(bundle, name, str(place))
        except (UnavailableError, GateError) as error:
            unusable[name] = str(error)


def bench(
    bundle: Bundle,
    data: Dataset | None,
    runtime: str,
    frontend: str,
    device: str,
    batch_sizes: Sequence[int],
    seconds: float,
) -> Bench:
    pixels, rows, unusable = Probes.of(bundle).pixels, [], dict[str, str]()
    for usual in usable_engines(bundle, runtime, device, unusable):
        for size in batch_sizes:
            log.info("Timing %s with batches of %d.", usual.name, size)
            tuning = replace(usual.tuning, batch_size=size)
            engine = usual if tuning == usual.tuning else load(type(usual), usual.graph, usual.device, tuning)
            rows.append(_network_row(engine, filled(pixels, size), seconds))
    log.info("Timing the whole way.")
    engine = open_runtime(bundle, runtime, device)
    return Bench(hardware(engine.device), cores(), rows, _whole(bundle, engine, data, frontend, seconds), unusable)


def _network_row(engine: Runtime, batch: Pixels, seconds: float) -> NetworkRow:
    engine.run(batch)
    rate, times = network_rate(engine, batch, seconds), list[float]()
    while len(times) < _LEAST_CALLS or sum(times) < seconds:
        start = time.perf_counter()
        engine.run(batch)
        times.append(time.perf_counter() - start)
    p50, p99 = (1000 * np.percentile(times, (50, 99))).tolist()
    return NetworkRow(engine.name, str(engine.device), engine.precision, len(batch), rate, p50, p99, len(times))


def _whole(bundle: Bundle, engine: Runtime, data: Dataset | None, frontend: str, seconds: float) -> FileToAnswer:
    manifest = bundle.manifest
    reader = CpuFrontEnd(manifest.input, manifest.preprocessing, manifest.sampling)
    given: list[Source] = (
        [*islice(data, _MOST_INPUTS)] if data else [*(probes := Probes.of(bundle)).files] or [*probes.pixels]
    )
    sources, parts = [], list[tuple[float, float, float]]()
    for source in given:
        try:
            parts.append(_parts(reader, engine, source))
            sources.append(source)
        except InputError as error:
            log.warning("Left out %s.", error)
        if np.sum(parts) > 2 * seconds and len(parts) >= _LEAST_CALLS:
            break
    if not sources:
        raise DeploykitError(f"None of the first {len(given)} inputs can be read.")

    with Predictor(bundle.folder, runtime=engine.name, frontend=frontend, device=str(engine.device)) as predictor:
        predictor.predict(sources[0])
        start = time.perf_counter()
        inputs = takewhile(lambda _: time.perf_counter() < start + 2 * seconds, cycle(sources))
        rate = sum(1 for _ in predictor.predict_many(AtRest(inputs))) / (time.perf_counter() - start)
    cold, peak = _cold_start(bundle, predictor, sources[0])
    what = f"{len(sources)} of {data.path}" if data else "synthetic photos"
    decode, resize, network = (1000 * np.mean(parts, axis=0)).tolist()
    return FileToAnswer(engine.name, predictor.frontend, what, rate, decode, resize, network, cold, peak)


def _parts(reader: CpuFrontEnd, engine: Runtime, source: Source) -> tuple[float, float, float]:
    """Seconds to decode, to resize and in the network."""
    rows, _ = reader.read(source)  # which also warms the file
    resizing: list[float] = []

    def resize(picture: Picture) -> None:
        start = time.perf_counter()
        for place in reader.sampling.places if still is None else (0.5,):
            fit(picture, reader.preprocessing, reader.spec, place)
        resizing.append(time.perf_counter() - start)

    start = time.perf_counter()
    if (still := reader.still(source, reader.preprocessing)) is not None:
        resize(still)
    else:
        reader.frames(
            source, lambda count: reader.sampling.indices_for(reader.spec, count), resize, reader.preprocessing
        )
    read = time.perf_counter()
    copies = max(1, engine.batch_size // len(rows))  # by itself it would pay for a whole batch
    engine.run(np.stack(rows * copies))
    return max(0, read - start - sum(resizing)), sum(resizing), (time.perf_counter() - read) / copies


def _cold_start(bundle: Bundle, predictor: Predictor, source: Source) -> tuple[float, float | None]:
    """A new process that answers one input, with the engine already cached."""
    from PIL import Image

    with TemporaryDirectory(prefix="deploykit-bench-") as folder:
        file = source if isinstance(source, Path) else Path(folder, "input")
        if isinstance(source, bytes):
            file.write_bytes(source)
        elif isinstance(source, np.ndarray):
            Image.fromarray((source[0] if source.ndim == 4 else source).squeeze()).save(file, "PNG")
        arguments = (bundle.folder, predictor.runtime, predictor.frontend, predictor.device, file)
        start = time.perf_counter()
        run = subprocess.run(
            [sys.executable, "-c", _FIRST_ANSWER, *map(str, arguments)], capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
    if run.returncode:
        raise DeploykitError(f"A new process cannot answer: {run.stderr.strip().rpartition(chr(10))[2]}")
    return seconds, int(run.stdout.split()[-1]) / 1e6 or None
