"""What binary models, multi-label models and detectors share: scores that a threshold turns into yes or no."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deploykit.common.tasks.base import Decisions, Label, Task
from deploykit.common.tasks.curves import OperatingPoint, ScoreRanking, point_at
from deploykit.common.tasks.scores import Scores
from deploykit.errors import UsageError

USUAL_THRESHOLD = 0.5

FAILED_SCORE = -1.0
"""Below every real score."""

_SHOWN_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


class ThresholdTask(Task, ABC):
    @property
    def threshold(self) -> float:
        return USUAL_THRESHOLD if self.meaning.threshold is None else self.meaning.threshold

    @abstractmethod
    def scores_and_truth(self, decisions: Decisions, labels: Sequence[Label]) -> tuple[Scores, NDArray[np.bool_]]:
        """Every yes-or-no question that the data asks, in one flat array: its score, and its true answer."""

    def threshold_table(self, decisions: Decisions, labels: Sequence[Label]) -> list[OperatingPoint]:
        scores, truth = self.scores_and_truth(decisions, labels)
        return [point_at(threshold, scores, truth) for threshold in sorted({*_SHOWN_THRESHOLDS, self.threshold})]

    def pick_threshold(
        self, decisions: Decisions, labels: Sequence[Label], least_recall: float | None, least_precision: float | None
    ) -> OperatingPoint:
        """With a least precision, the best recall that keeps it. With a least recall alone, the best precision.

        Raises:
            UsageError: No threshold gives what is wanted on this data.
        """
        scores, truth = self.scores_and_truth(decisions, labels)
        if not truth.any():
            raise UsageError("A threshold cannot be picked on data without positives; add some.")
        points = ScoreRanking(scores, truth).operating_points()
        with_recall = [point for point in points if point.recall >= (least_recall or 0)]
        if not with_recall:
            raise UsageError(f"No threshold gives a recall of {least_recall:.1%}, since some positives get no score.")
        most_precise = max(with_recall, key=lambda point: (point.precision, point.recall))
        if least_precision is None:
            return most_precise
        if most_precise.precision < least_precision:
            raise UsageError(
                f"No threshold gives a precision of {least_precision:.1%} here: the most is "
                f"{most_precise.precision:.1%}, at a recall of {most_precise.recall:.1%}; ask for less."
            )
        fitting = [point for point in with_recall if point.precision >= least_precision]
        return max(fitting, key=lambda point: (point.recall, point.precision))
