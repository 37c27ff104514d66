"""What binary models, multi-label models and detectors share: scores that a threshold turns into yes or no.

Their metrics across all thresholds are defined as scikit-learn defines them.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.tensor_names import DECISIONS_NAME, SCORES_NAME
from deploykit.common.tasks.base import Decisions, Label, Task
from deploykit.common.tasks.scores import Scores, ScoringTask
from deploykit.errors import UsageError

USUAL_THRESHOLD = 0.5

FAILED_SCORE = -1.0
"""Below every real score."""

_SHOWN_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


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


class ThresholdTask(Task):
    @property
    def threshold(self) -> float:
        return USUAL_THRESHOLD if self.meaning.threshold is None else self.meaning.threshold

    @abstractmethod
    def scores_and_truth(self, decisions: Decisions, labels: Sequence[Label]) -> tuple[Scores, NDArray[np.bool_]]:
        """Returns the score and the true answer of every yes-or-no question that the data asks, in flat arrays."""

    def threshold_table(self, decisions: Decisions, labels: Sequence[Label]) -> list[OperatingPoint]:
        scores, truth = self.scores_and_truth(decisions, labels)
        return [point_at(threshold, scores, truth) for threshold in sorted({*_SHOWN_THRESHOLDS, self.threshold})]

    def pick_threshold(
        self, decisions: Decisions, labels: Sequence[Label], min_recall: float | None, min_precision: float | None
    ) -> OperatingPoint:
        """Picks the best recall that keeps `min_precision` or, with `min_recall` alone, the best precision.

        Raises:
            UsageError: No threshold gives what is wanted on this data.
        """
        scores, truth = self.scores_and_truth(decisions, labels)
        if not truth.any():
            raise UsageError("A threshold cannot be picked on data without positives; add some.")
        points = ScoreRanking(scores, truth).operating_points()
        with_recall = [point for point in points if point.recall >= (min_recall or 0)]
        if not with_recall:
            raise UsageError(f"No threshold gives a recall of {min_recall:.1%}, since some positives get no score.")
        most_precise = max(with_recall, key=lambda point: (point.precision, point.recall))
        if min_precision is None:
            return most_precise
        if most_precise.precision < min_precision:
            raise UsageError(
                f"No threshold gives a precision of {min_precision:.1%} here: the most is "
                f"{most_precise.precision:.1%}, at a recall of {most_precise.recall:.1%}; ask for less."
            )
        fitting = [point for point in with_recall if point.precision >= min_precision]
        return max(fitting, key=lambda point: (point.recall, point.precision))


class YesOrNoTask(ScoringTask, ThresholdTask):
    """A score for each class, and a threshold that says which of them are present."""

    def is_present(self, answer: Scores) -> NDArray[np.bool_]:
        return answer >= self.threshold

    @property
    def served(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys((SCORES_NAME, DECISIONS_NAME), (len(self.classes.labels),))

    def as_tensors(self, answer: Scores) -> dict[str, NDArray[np.float32]]:
        return {SCORES_NAME: answer.astype(np.float32), DECISIONS_NAME: self.is_present(answer).astype(np.float32)}
