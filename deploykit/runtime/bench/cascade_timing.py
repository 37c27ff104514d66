"""Times a cascade against its last variant alone, from file to answer."""

import statistics
import time
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice

from deploykit.common.datasets.dataset import Dataset
from deploykit.runtime.inference.cascade import Cascade
from deploykit.runtime.inference.workers import Workers
from deploykit.runtime.media.source import Source

_INPUTS = 240
_TURNS = 3
_SECONDS_A_TURN = 2.0  # a shorter turn mostly times its first and last batch, during which some cores are idle


def speedup_over_last_variant(cascade: Cascade, data: Dataset) -> float:
    """The two take turns, so that a noisy moment hits both."""
    alone = replace(cascade, variants=cascade.variants[-1:])
    sources: list[Source] = list(islice(data.subset(range(0, len(data), max(1, len(data) // _INPUTS))), _INPUTS))
    cascade.warm_up()
    filling = list(islice(cycle(sources), alone.workers * alone.batch_size))
    count = max(len(filling), round(_SECONDS_A_TURN * len(filling) / _seconds(alone, filling)))
    endless = cycle(sources)
    turns = [list(islice(endless, count)) for _ in range(_TURNS)]
    return statistics.median(_seconds(alone, inputs) / _seconds(cascade, inputs) for inputs in turns)


def _seconds(cascade: Cascade, sources: list[Source]) -> float:
    with closing(Workers(cascade)) as workers:
        start = time.perf_counter()
        list(workers.stream(sources, lambda names, _: names))
        return time.perf_counter() - start
