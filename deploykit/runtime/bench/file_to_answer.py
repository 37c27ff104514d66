"""Times the whole way from a file to its answer: the throughput, each step, and a cold start."""

import logging
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets.dataset import Dataset
from deploykit.errors import DeploykitError, InputError
from deploykit.predictor import Predictor
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.inference.streaming import AtRest
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.resize import Picture, fit
from deploykit.runtime.media.source import Source

log = logging.getLogger(__name__)

_MIN_INPUTS = 5
_MAX_INPUTS = 200
_FIRST_ANSWER = """
import sys, deploykit, deploykit.common.host.memory
deploykit.Predictor(sys.argv[1], runtime=sys.argv[2], frontend=sys.argv[3], device=sys.argv[4]).predict(sys.argv[5])
print(deploykit.common.host.memory.peak_memory_bytes() or 0)
"""


@dataclass(frozen=True)
class FileToAnswer:
    """The speed with what `predict` would choose. The three steps are means for one input, on the CPU front end."""

    runtime: str
    """Such as `openvino`."""
    frontend: str
    """The one that `per_second` was measured with."""
    inputs: str
    """Which inputs were timed, in words."""
    per_second: float
    """Inputs a second of `Predictor.predict_many`."""
    decode_ms: float
    """Reading and decoding."""
    resize_ms: float
    """Resizing and cropping."""
    network_ms: float
    """Running the network."""
    cold_start_seconds: float
    """How long a new process takes to answer one input, with the engine already cached."""
    peak_memory_mb: float | None
    """That process's peak memory, if the system reports it."""


def time_file_to_answer(
    bundle: Bundle, engine: Runtime, data: Dataset | None, frontend: str, seconds: float
) -> FileToAnswer:
    """Measures on the first inputs of `data`, or on the bundle's synthetic photos if there is none."""
    manifest = bundle.manifest
    reader = CpuFrontEnd(manifest.input, manifest.preprocessing, manifest.sampling)
    candidates = _candidates(bundle, data)
    sources = []
    step_seconds: list[tuple[float, float, float]] = []
    for source in candidates:
        try:
            step_seconds.append(_time_steps(reader, engine, source))
            sources.append(source)
        except InputError as error:
            log.warning("Left out %s.", error)
        if np.sum(step_seconds) > 2 * seconds and len(sources) >= _MIN_INPUTS:
            break
    if not sources:
        raise DeploykitError(f"None of the first {len(candidates)} inputs can be read.")

    with Predictor(bundle.folder, runtime=engine.name, frontend=frontend, device=str(engine.device)) as predictor:
        per_second = _throughput(predictor, sources, 2 * seconds)
    cold_start_seconds, peak_memory_mb = _cold_start(bundle, predictor, sources[0])
    decode_ms, resize_ms, network_ms = (1000 * np.mean(step_seconds, axis=0)).tolist()
    return FileToAnswer(
        runtime=engine.name,
        frontend=predictor.frontend,
        inputs=f"{len(sources)} of {data.path}" if data else "synthetic photos",
        per_second=per_second,
        decode_ms=decode_ms,
        resize_ms=resize_ms,
        network_ms=network_ms,
        cold_start_seconds=cold_start_seconds,
        peak_memory_mb=peak_memory_mb,
    )


def _candidates(bundle: Bundle, data: Dataset | None) -> list[Source]:
    if data:
        return list(islice(data, _MAX_INPUTS))
    probes = Probes.of(bundle)
    return list(probes.files) or list(probes.pixels)


def _throughput(predictor: Predictor, sources: Sequence[Source], seconds: float) -> float:
    """Predicts the sources over and over for `seconds`, and returns inputs per second."""
    predictor.predict(sources[0])  # warms it up
    start = time.perf_counter()
    inputs = takewhile(lambda _: time.perf_counter() < start + seconds, cycle(sources))
    count = sum(1 for _ in predictor.predict_many(AtRest(inputs)))
    return count / (time.perf_counter() - start)


def _time_steps(reader: CpuFrontEnd, engine: Runtime, source: Source) -> tuple[float, float, float]:
    """Returns the seconds that one input spends in decoding, in resizing and in the network."""
    rows = reader.read(source).rows  # which also warms the file
    resizing: list[float] = []

    def resize(picture: Picture, places: Sequence[float] = reader.sampling.places) -> None:
        start = time.perf_counter()
        for place in places:
            fit(picture, reader.preprocessing, reader.spec, place)
        resizing.append(time.perf_counter() - start)

    start = time.perf_counter()
    still = reader.still(source, reader.preprocessing)
    if still is not None:
        resize(still, places=(0.5,))  # a photo has only the centre crop
    else:
        reader.frames(source, reader.choose, resize, reader.preprocessing)
    read_at = time.perf_counter()
    engine.run(np.stack(rows))
    network_seconds = time.perf_counter() - read_at
    resize_seconds = sum(resizing)
    decode_seconds = max(0, read_at - start - resize_seconds)
    return decode_seconds, resize_seconds, network_seconds


def _cold_start(bundle: Bundle, predictor: Predictor, source: Source) -> tuple[float, float | None]:
    """Returns the seconds and peak megabytes of a new process that answers one input, with the engine cached."""
    with TemporaryDirectory(prefix="deploykit-bench-") as folder:
        file = _as_file(source, Path(folder))
        arguments = (str(bundle.folder), predictor.runtime, predictor.frontend, predictor.device, str(file))
        start = time.perf_counter()
        run = subprocess.run([sys.executable, "-c", _FIRST_ANSWER, *arguments], capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if run.returncode:
        last_line = run.stderr.strip().rpartition("\n")[2]
        raise DeploykitError(f"A new process cannot answer: {last_line}")
    return seconds, int(run.stdout.split()[-1]) / 1e6 or None  # 0 where the system does not report it


def _as_file(source: Source, folder: Path) -> Path:
    if isinstance(source, Path):
        return source
    file = folder / "input"
    if isinstance(source, bytes):
        file.write_bytes(source)
    elif isinstance(source, np.ndarray):
        frame = source[0] if source.ndim == 4 else source
        Image.fromarray(frame.squeeze()).save(file, "PNG")
    return file
