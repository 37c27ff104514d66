"""Times a network alone, on ready pixels."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from deploykit.bundle.graphs import ONNX_FLOAT16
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
    """Measures inputs per second for about `seconds`, with every lane of the engine kept busy."""
    engine.run(batch)  # an engine may prepare for a batch size when it first meets it

    def lane(_: int) -> float:
        start = time.perf_counter()
        calls = 0
        while not calls or time.perf_counter() < start + seconds:
            engine.run(batch)
            calls += 1
        return calls * len(batch) / (time.perf_counter() - start)

    with ThreadPoolExecutor(engine.lanes) as pool:
        return sum(pool.map(lane, range(engine.lanes)))


def filled(pixels: Pixels, rows: int) -> Pixels:
    """Returns a batch of exactly `rows` rows, repeating `pixels` if there are too few."""
    return pixels[np.arange(rows) % len(pixels)]


def against_float(bundle: Bundle, device: str) -> Speed | None:
    """Times the engine that `predict` would choose, in turns with what the same runtime offers without it.

    That is float16 for int8 on a GPU, and otherwise float32. Returns None if the engine is float32 itself, or if
    float32 would need a slow build of its own.
    """
    engine = open_runtime(bundle, device=device)
    has_half = engine.device.kind == "cuda" and bundle.find_graph(ONNX_FLOAT16) is not None
    if engine.precision == "int8" and has_half:
        float_precision = "float16"
    elif engine.precision == "float32" or engine.builds_slowly:
        return None
    else:
        float_precision = "float32"
    float_engine = open_runtime(bundle, engine.name, str(engine.device), float_precision)
    batch = filled(Probes.of(bundle).pixels, engine.batch_size)
    rates = []
    float_rates = []
    for _ in range(_TURNS):
        rates.append(network_rate(engine, batch, _SECONDS_A_TURN))
        float_rates.append(network_rate(float_engine, batch, _SECONDS_A_TURN))
    return Speed(
        runtime=engine.name,
        hardware=hardware(engine.device),
        precision=engine.precision,
        rate=statistics.median(rates),
        float_rate=statistics.median(float_rates),
        float_precision=float_engine.precision,
    )
