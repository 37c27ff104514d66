"""Finds which of a bundle's precisions is the fastest on this CPU. It is timed once, and remembered in the cache."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from deploykit.common.bundle.graphs import GraphFile
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import Pixels
from deploykit.common.host.cpu import cores
from deploykit.common.host.locations import record_path, store_record
from deploykit.common.host.machine import CPU, hardware
from deploykit.runtime.engines.base import Runtime

log = logging.getLogger(__name__)

_TURNS = 4
_SECONDS_A_TURN = 0.12
# A smaller gain is within the noise of timing, as a factor and in seconds of one core for an input.
_MIN_SPEEDUP = 1.03
_MIN_SAVING = 5e-5


def fastest_graph(
    bundle: Bundle, runtime: str, graphs: Sequence[GraphFile], load: Callable[[GraphFile], Runtime]
) -> GraphFile:
    """Chooses among graphs that are in the export's order, which stands where the export ran on the same hardware."""
    speed = bundle.manifest.speed
    if len(graphs) == 1 or (speed and (speed.runtime, speed.hardware) == (runtime, hardware(CPU))):
        return graphs[0]
    by_label = {graph.kind.label: graph for graph in graphs}
    files = [(graph.file.sha256, graph.kind) for graph in graphs]
    record = record_path("precisions", files, runtime, hardware(CPU), cores())
    with suppress(OSError, KeyError, ValueError, TypeError):
        return by_label[json.loads(record.read_text())]
    engines = [load(graph) for graph in graphs]
    rates = rates_in_turns(engines, Probes.of(bundle).pixels)
    best = fastest_first(engines, rates)[0].graph
    timed = ", ".join(f"{rate:.1f} in {label}" for label, rate in zip(by_label, rates, strict=True))
    log.info("Inputs a second on this machine: %s. So %s answers.", timed, best.kind.label)
    with suppress(OSError):  # without a cache, they are timed at every start
        store_record(record, json.dumps(best.kind.label))
    return best


def fastest_first(engines: Sequence[Runtime], rates: Sequence[float]) -> list[Runtime]:
    """Sorts engines by speed. One passes another that was given before it only if it is clearly faster."""
    seconds = {engine: engine.tuning.threads / rate for engine, rate in zip(engines, rates, strict=True)}
    ranked: list[Runtime] = []
    for engine in engines:
        to_beat = max(seconds[engine] * _MIN_SPEEDUP, seconds[engine] + _MIN_SAVING)
        place = next((at for at, other in enumerate(ranked) if seconds[other] > to_beat), len(ranked))
        ranked.insert(place, engine)
    return ranked


def rates_in_turns(engines: Sequence[Runtime], pixels: Pixels) -> list[float]:
    """Measures each engine's inputs a second. They take turns, and the best counts: a busy host only slows one."""
    turns = [
        [network_rate(engine, filled(pixels, engine.batch_size), _SECONDS_A_TURN, warm=turn > 0) for engine in engines]
        for turn in range(_TURNS)
    ]
    return [max(rates) for rates in zip(*turns, strict=True)]


def network_rate(engine: Runtime, batch: Pixels, seconds: float, warm: bool = False) -> float:
    """Measures inputs per second for about `seconds`, with every lane of the engine kept busy."""
    if not warm:  # an engine may prepare for a batch size when it first meets it
        engine.run(batch)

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
