"""What binary models, multi-label models and detectors share: scores that a threshold turns into yes or no."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.tensor_names import DECISIONS_NAME, SCORES_NAME
from deploykit.common.tasks.base import Decisions, Label, Task
from deploykit.common.tasks.curves import OperatingPoint, ScoreRanking, point_at
from deploykit.common.tasks.scores import Scores, ScoringTask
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


class YesOrNoTask(ScoringTask, ThresholdTask, ABC):
    """A score for each class, and a threshold that says which of them are present."""

    def is_present(self, answer: Scores) -> NDArray[np.bool_]:
        return answer >= self.threshold

    @property
    def served(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys((SCORES_NAME, DECISIONS_NAME), (len(self.classes.labels),))

    def as_tensors(self, answer: Scores) -> dict[str, NDArray[np.float32]]:
        return {SCORES_NAME: answer.astype(np.float32), DECISIONS_NAME: self.is_present(answer).astype(np.float32)}
