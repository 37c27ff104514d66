"""Times a network alone, on ready pixels."""

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from deploykit.bundle.measurements import Speed
from deploykit.bundle.probes import Probes
from deploykit.bundle.reader import Bundle
from deploykit.core.inputs import Pixels
from deploykit.host.machine import hardware
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.registry import open_runtime

_TURNS = 3
_SECONDS_A_TURN = 0.15


def network_rate(engine: Runtime, batch: Pixels, seconds: float) -> float:
    """Inputs a second, with every lane kept busy."""

    def lane(_: int) -> float:
        start, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() < start + seconds:
            engine.run(batch)
            calls += 1
        return calls * len(batch) / (time.perf_counter() - start)

    with ThreadPoolExecutor(engine.lanes) as pool:
        return sum(pool.map(lane, range(engine.lanes)))


def filled(pixels: Pixels, rows: int) -> Pixels:
    return pixels[np.arange(rows) % len(pixels)]


def against_float(bundle: Bundle, device: str) -> Speed | None:
    """The engine that `predict` would choose, taking turns with float32 on the same one.

    None if they are the same, or if float32 would need a slow build of its own.
    """
    engine = open_runtime(bundle, device=device)
    if engine.precision == "float32" or engine.builds_slowly:
        return None
    pair: Sequence[Runtime] = (engine, open_runtime(bundle, engine.name, str(engine.device), "float32"))
    batch = filled(Probes.of(bundle).pixels, engine.batch_size)
    turns = [[network_rate(each, batch, _SECONDS_A_TURN) for each in pair] for _ in range(_TURNS)]
    rate, float_rate = map(statistics.median, zip(*turns, strict=True))
    return Speed(
        runtime=engine.name,
        hardware=hardware(engine.device),
        precision=engine.precision,
        rate=rate,
        float_rate=float_rate,
    )
