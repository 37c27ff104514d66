"""Times a cascade against its last variant alone, from file to answer."""

import math
import statistics
import time
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from deploykit.common.datasets.dataset import Dataset
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.inference.workers import Workers
from deploykit.runtime.media.source import Source

_INPUTS = 240
_TURNS = 5
# A short turn mostly times the first and the last batch, during which some cores are idle. So its inputs are repeated.
_MIN_SECONDS = 1.5
_MAX_REPEATS = 16


class CascadeTiming(NamedTuple):
    speedup: float
    handed_on: float
    """The fraction of the inputs that the last variant answered."""


def against_its_last_variant(cascade: Cascade, data: Dataset) -> CascadeTiming:
    """Times a cascade and its last variant. The two take turns, so that a noisy moment hits both."""
    alone = replace(cascade, variants=cascade.variants[-1:])
    sources: list[Source] = list(islice(data.subset(range(0, len(data), max(1, len(data) // _INPUTS))), _INPUTS))
    for each in (cascade, alone):  # an engine prepares for whole batches when the first one comes
        _run(each, sources[: 2 * each.batch_size])

    warm = sources[: cascade.workers * cascade.batch_size]
    seconds_of_a_turn = _run(alone, warm)[0] / len(warm) * len(sources) / _TURNS
    repeats = min(_MAX_REPEATS, math.ceil(_MIN_SECONDS / seconds_of_a_turn))

    speedups, answered_by = [], []
    for turn in range(min(_TURNS, len(sources))):
        inputs = repeats * sources[turn::_TURNS]
        seconds, variants = _run(cascade, inputs)
        speedups.append(_run(alone, inputs)[0] / seconds)
        answered_by += variants
    handed_on = answered_by.count(cascade.manifest.last_variant) / len(answered_by)
    return CascadeTiming(statistics.median(speedups), handed_on)


def _run(cascade: Cascade, sources: list[Source]) -> tuple[float, list[object]]:
    """Returns the seconds, and for each input the variant that answered, or its error."""
    with closing(Workers(cascade)) as workers:
        start = time.perf_counter()
        outcomes: list[object] = list(workers.stream(sources, lambda _, answered: [each.variant for each in answered]))
        return time.perf_counter() - start, outcomes
