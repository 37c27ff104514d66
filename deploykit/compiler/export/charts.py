"""The geometry of the report's charts. The template draws them, and escapes their text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.compiler.quant.calibration import Histogram

WIDTH, HEIGHT = 240, 64
_BARS = 60


@dataclass(frozen=True)
class Chart:
    title: str
    points: str
    left: str
    right: str
    marks: Sequence[float] = ()
    """Where vertical lines stand."""


def histogram_chart(name: str, histogram: Histogram, thresholds: tuple[float, float]) -> Chart:
    """Counts are on a log scale, since the tails are what a threshold cuts."""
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
