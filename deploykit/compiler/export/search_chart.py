"""The geometry of the report's plot of speed against accuracy, for all that `--accelerate` tried."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deploykit.compiler.accelerate.exploring import Exploration
from deploykit.compiler.accelerate.search import Choice

WIDTH, HEIGHT = 720, 260
_LOSSES_SHOWN = 8  # times the loss that is allowed; what loses more lies on the bottom edge


class Dot(NamedTuple):
    x: float
    y: float
    title: str


@dataclass(frozen=True)
class SearchChart:
    curves: list[list[Dot]]
    """For each candidate, a dot for each threshold."""
    chosen: Dot | None
    wanted_y: float
    speed_ticks: list[tuple[float, str]]
    kept_ticks: list[tuple[float, str]]
    width: int = WIDTH
    height: int = HEIGHT


def search_chart(found: Exploration, chosen: Choice | None) -> SearchChart | None:
    """None if no candidate was faster than plain int8."""
    choices, keep = [choice for own in found.tried for choice in own], found.search.keep
    if not choices:
        return None
    fastest = max(choice.speedup for choice in choices)
    most = max(1, *(choice.kept for choice in choices)) + 0.002
    least = max(0, 1 - _LOSSES_SHOWN * max(1 - keep, 0.005))

    def x_of(speedup: float) -> float:
        return round(WIDTH * (speedup - 1) / (fastest - 1), 1)

    def y_of(kept: float) -> float:
        return round(HEIGHT * (most - max(kept, least)) / (most - least), 1)

    def dot(choice: Choice) -> Dot:
        figures = f"{choice.handed_on:.0%} handed on: {choice.speedup:.2f} times, keeps {choice.kept:.1%}"
        return Dot(x_of(choice.speedup), y_of(choice.kept), f"{choice.trial.candidate}; {figures}")

    return SearchChart(
        curves=[[dot(choice) for choice in own] for own in found.tried if own],
        chosen=dot(chosen) if chosen else None,
        wanted_y=y_of(keep),
        speed_ticks=[(x_of(speedup), f"{speedup:.1f}") for speedup in np.linspace(1, fastest, 6).tolist()],
        kept_ticks=[(y_of(kept), f"{kept:.1%}") for kept in np.linspace(least, 1, 5).tolist()],
    )
