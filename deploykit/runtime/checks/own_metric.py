"""A metric of the user's own, which the gate judges beside the task's."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.tasks.base import METRIC_TITLES, Answer, Label, Task
from deploykit.common.tasks.comparisons import WholeSetMetric
from deploykit.errors import UsageError, first_line

MetricFunction: TypeAlias = Callable[[NDArray[Any], NDArray[Any]], float]
"""Takes the labels and the scores, as scikit-learn's metrics do. Higher is better, and none is below 0."""


@dataclass(frozen=True)
class OwnMetric:
    function: MetricFunction

    @property
    def name(self) -> str:
        name: str = getattr(getattr(self.function, "func", self.function), "__name__", "")
        if not name.isidentifier():
            return "own metric"
        return f"own {name}" if name in METRIC_TITLES else name  # or it would replace the task's own figure

    def compare(
        self, task: Task, ours: Sequence[Answer | None], theirs: Sequence[Answer | None], labels: Sequence[Label]
    ) -> WholeSetMetric:
        """Leaves out the inputs that either model failed on. Raises UsageError if the function fails on the rest."""
        rows = [row for row in range(len(labels)) if ours[row] is not None and theirs[row] is not None]
        truth = np.array([labels[row] for row in rows])
        our_metric, their_metric = (
            self._bootstrapped(truth, task.for_users_metric([each[row] for row in rows])) for each in (ours, theirs)
        )
        return WholeSetMetric(self.name, our_metric, their_metric, len(rows), rarest=len(rows))

    def _bootstrapped(self, truth: NDArray[Any], scores: NDArray[Any]) -> Callable[[NDArray[np.int64]], float]:
        """Checks the metric on all inputs, and returns a function that computes it on a resampling of them."""
        given = f"labels of shape {truth.shape} and scores of shape {scores.shape}"
        try:
            value = float(self.function(truth, scores))
        except Exception as error:
            raise UsageError(f"The metric {self.name} fails on {given}: {first_line(error)}.") from error
        if not 0 <= value < np.inf:
            raise UsageError(f"The metric {self.name} gives {value}; make it 0 or more, with higher being better.")

        def resampled(times_drawn: NDArray[np.int64]) -> float:
            drawn = np.repeat(np.arange(len(truth)), times_drawn)
            try:
                with warnings.catch_warnings(action="ignore"):
                    return self.function(truth[drawn], scores[drawn])
            except ValueError:  # a resampling may lack a class
                return np.nan

        return resampled
