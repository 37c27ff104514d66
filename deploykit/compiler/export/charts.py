"""The geometry of the report's charts. The template draws them, and escapes their text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.compiler.accelerate.exploring import Exploration
from deploykit.compiler.accelerate.search import Choice
from deploykit.compiler.quant.calibration import Histogram

WIDTH, HEIGHT = 240, 64
_BARS = 60
_SEARCH_WIDTH, _SEARCH_HEIGHT = 720, 260
_LOSSES_SHOWN = 8  # times the loss that is allowed; what loses more lies on the bottom edge


@dataclass(frozen=True)
class Chart:
    title: str
    points: str
    left: str
    right: str
    marks: Sequence[float] = ()
    """Where vertical lines stand."""


def histogram_chart(name: str, histogram: Histogram, thresholds: tuple[float, float]) -> Chart:
    """Plots a histogram with its thresholds. Counts are on a log scale, since the tails are what a threshold cuts."""
    low, high = min(histogram.least, thresholds[0]), max(histogram.most, thresholds[1])
    counts = histogram.counts.numpy()
    centres = (np.arange(len(counts)) + 0.5) * (2 * histogram.reach / len(counts)) - histogram.reach
    heights = np.log1p(np.histogram(centres.clip(low, high), _BARS, (low, high), weights=counts)[0])
    tops = HEIGHT * (1 - heights / heights.max())
    corners = [(WIDTH * (bar + side) / _BARS, top) for bar, top in enumerate(tops) for side in (0, 1)]
    marks = [round(WIDTH * (value - low) / (high - low), 1) for value in thresholds if value]
    return Chart(name, _points([(0, HEIGHT), *corners, (WIDTH, HEIGHT)]), f"{low:.3g}", f"{high:.3g}", marks)


def curve_chart(name: str, curve: Sequence[tuple[int, float]]) -> Chart:
    steps, values = zip(*((step, value) for step, value in curve if math.isfinite(value)), strict=True)
    across, up = max(steps[-1] - steps[0], 1), (max(values) - min(values)) or 1
    corners = [
        (WIDTH * (step - steps[0]) / across, HEIGHT * (max(values) - value) / up)
        for step, value in zip(steps, values, strict=True)
    ]
    return Chart(name, _points(corners), f"step {steps[0]}: {values[0]:.3g}", f"step {steps[-1]}: {values[-1]:.3g}")


def _points(corners: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:.0f},{y:.0f}" for x, y in corners)


def search_chart(found: Exploration) -> dict[str, object] | None:
    """Plots speed against accuracy for all that `--accelerate` tried. None if nothing gained time."""
    curves = [[choice for choice in own if choice.speedup > 1] for own in found.tried.values()]
    choices, keep = [choice for own in curves for choice in own], found.search.keep
    if found.chosen:
        choices.append(found.chosen)
    if not choices:
        return None
    fastest = max(choice.speedup for choice in choices)
    most = max(1, *(choice.kept for choice in choices)) + 0.002
    least = max(0, 1 - _LOSSES_SHOWN * max(1 - keep, 0.005))

    def x_of(speedup: float) -> float:
        return round(_SEARCH_WIDTH * (speedup - 1) / (fastest - 1), 1)

    def y_of(kept: float) -> float:
        return round(_SEARCH_HEIGHT * (most - max(kept, least)) / (most - least), 1)

    def dot(choice: Choice) -> dict[str, object]:
        figures = f"{choice.handed_on:.0%} handed on: {choice.speedup:.2f} times, keeps {choice.kept:.1%}"
        return {"x": x_of(choice.speedup), "y": y_of(choice.kept), "title": f"{choice.trial.candidate}; {figures}"}

    return {
        "curves": [[dot(choice) for choice in own] for own in curves if own],  # a dot for each threshold
        "chosen": dot(found.chosen) if found.chosen else None,
        "wanted_y": y_of(keep),
        "speed_ticks": [(x_of(speedup), f"{speedup:.1f}") for speedup in np.linspace(1, fastest, 6).tolist()],
        "kept_ticks": [(y_of(kept), f"{kept:.1%}") for kept in np.linspace(least, 1, 5).tolist()],
        "width": _SEARCH_WIDTH,
        "height": _SEARCH_HEIGHT,
    }
