"""`deploykit bench --tune`: searches runtime, threads, streams and batch size for the best throughput."""

import logging
import statistics
from collections.abc import Iterator
from dataclasses import astuple, replace

from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import Pixels
from deploykit.common.host.machine import CPU
from deploykit.errors import UnavailableError
from deploykit.runtime.bench.bench import usable_engines
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.fastest import filled, network_rate
from deploykit.runtime.engines.registry import load
from deploykit.runtime.engines.tuning import Tuning, store, tuned

log = logging.getLogger(__name__)

_TURNS = 3
_MIN_SPEEDUP = 1.03  # less than this is noise, and the settings before stand


def tune(bundle: Bundle, runtime: str, device: str, seconds: float) -> dict[str, Tuning]:
    """Stores and returns the best settings of each runtime that has the best precision, fastest first."""
    pixels = Probes.of(bundle).pixels
    unusable: dict[str, str] = {}
    engines = list(usable_engines(bundle, runtime, device, unusable))
    if not engines:
        raise UnavailableError(f"No runtime can run {bundle.folder} here. {' '.join(unusable.values())}")
    if engines[0].device != CPU or "float32" not in bundle.manifest.precisions_for("cpu"):
        engines = [engine for engine in engines if engine.precision != "float32"] or engines
    # `auto` must go on without importing torch, wherever it could before.
    engines = [engine for engine in engines if not engine.needs_torch] or engines
    ranked: list[Runtime] = []
    for engine in engines:
        best = _search(engine, pixels, seconds)
        if ranked and _beats(best, ranked[0], pixels, seconds):
            ranked.insert(0, best)
        else:
            ranked.append(best)
    found = {engine.name: engine.tuning for engine in ranked}
    # Tuning one runtime says nothing of the others, so their settings and the order stay.
    before = {} if runtime == "auto" else tuned(bundle, ranked[0].device)
    path = store(bundle, ranked[0].device, before | found)
    log.info("Stored the tuning in %s.", path)
    return found


def _search(engine: Runtime, pixels: Pixels, seconds: float) -> Runtime:
    """Starts from the default settings, tries one change at a time, and returns the fastest engine."""
    kind = type(engine)
    max_batch = engine.graph.input.max_batch
    usual = engine.default_tuning(engine.graph.input, engine.device)
    best = load(kind, engine.graph, engine.device, usual)

    def candidates() -> Iterator[Tuning]:
        if engine.device.kind == "cpu":
            half = max(1, usual.threads // 2)  # where two threads share a core
            yield Tuning(half, half, usual.batch_size)
            yield replace(usual, streams=half)
            yield replace(usual, streams=1)
        for size in (1, 2, 4, 8, 16, 32, max_batch):
            yield replace(best.tuning, batch_size=min(size, max_batch))  # `best` is the winner so far

    tried = {usual}
    for tuning in candidates():
        if tuning in tried:
            continue
        tried.add(tuning)
        log.info("Trying %s with %d threads, %d streams and batches of %d.", engine.name, *astuple(tuning))
        challenger = load(kind, engine.graph, engine.device, tuning)
        if _beats(challenger, best, pixels, seconds):
            best = challenger
        elif tuning.batch_size > 2 * best.batch_size:
            break  # larger ones would only take longer to lose
    return best


def _beats(challenger: Runtime, holder: Runtime, pixels: Pixels, seconds: float) -> bool:
    """Tells whether the challenger is clearly faster. The two take turns, so that a noisy moment hits both."""

    def rate(engine: Runtime) -> float:
        return network_rate(engine, filled(pixels, engine.batch_size), seconds / _TURNS)

    speedups = [rate(challenger) / rate(holder) for _ in range(_TURNS)]
    return statistics.median(speedups) > _MIN_SPEEDUP
