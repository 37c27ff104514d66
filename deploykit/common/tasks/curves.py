"""Metrics of scores against yes-or-no labels, across all thresholds. They are defined as scikit-learn defines them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deploykit.common.tasks.scores import Scores


class OperatingPoint(NamedTuple):
    """What happens if every score of at least `threshold` counts as positive."""

    threshold: float
    precision: float
    recall: float
    f1: float


class ScoreRanking:
    """Inputs sorted by score, once, so that a metric can be computed for many resamplings of them."""

    def __init__(self, scores: Scores, is_positive: NDArray[np.bool_]) -> None:
        self._order = np.argsort(-scores, kind="stable")
        ordered = scores[self._order]
        self._is_positive = is_positive[self._order]
        self._ends = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))  # of each run of equal scores
        self._thresholds = ordered[self._ends]

    def auc(self, times_drawn: NDArray[np.int64] | None = None) -> float:
        """Computes the area under the ROC curve. It is NaN unless there are both positives and negatives."""
        hits, false_alarms = self._counts(times_drawn)
        if not hits[-1] or not false_alarms[-1]:
            return np.nan
        area = np.trapezoid(np.append(0, hits), np.append(0, false_alarms))
        return float(area / (hits[-1] * false_alarms[-1]))

    def average_precision(self, times_drawn: NDArray[np.int64] | None = None) -> float:
        """Computes the average precision, which is NaN without positives."""
        hits, false_alarms = self._counts(times_drawn)
        if not hits[-1]:
            return np.nan
        precisions = hits / np.maximum(hits + false_alarms, 1)
        return float(np.diff(hits, prepend=0) @ precisions / hits[-1])

    def operating_points(self) -> list[OperatingPoint]:
        """Lists a point for each distinct score, highest first. Each threshold lies halfway down to the next score."""
        hits, false_alarms = self._counts(None)
        is_real = self._thresholds >= 0  # an input that failed has a score of -1
        scores = self._thresholds[is_real]
        thresholds = (scores + np.append(scores[1:], 0)) / 2
        rows = zip(thresholds.tolist(), hits[is_real].tolist(), false_alarms[is_real].tolist(), strict=True)
        return [operating_point(threshold, found, wrong, int(hits[-1])) for threshold, found, wrong in rows]

    def _counts(self, times_drawn: NDArray[np.int64] | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Counts the positives, and the negatives, that reach each threshold."""
        weights = np.ones(len(self._order), np.int64) if times_drawn is None else times_drawn[self._order]
        hits = np.cumsum(weights * self._is_positive)[self._ends]
        return hits, np.cumsum(weights)[self._ends] - hits


def operating_point(threshold: float, hits: int, false_alarms: int, positives: int) -> OperatingPoint:
    """Computes precision, recall and F1 from counts. A ratio of 0 to 0 is 0."""
    precision = hits / max(1, hits + false_alarms)
    f1 = 2 * hits / max(1, hits + false_alarms + positives)
    return OperatingPoint(threshold, precision, hits / max(1, positives), f1)


def point_at(threshold: float, scores: Scores, is_positive: NDArray[np.bool_]) -> OperatingPoint:
    chosen = scores >= threshold
    hits = int((chosen & is_positive).sum())
    return operating_point(threshold, hits, int(chosen.sum()) - hits, int(is_positive.sum()))
