"""What a task tells the gate about two models on the same inputs. `checks/intervals.py` turns each into a verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

R2_AGAINST_FLOAT = "R² against float"
"""A regressor's metric with the float model's values in place of labels."""


@dataclass(frozen=True)
class RightAnswers:
    """A metric that counts right answers. The gate asks what fraction of the reference's count is kept."""

    metric: str
    ours: Sequence[bool]
    theirs: Sequence[bool]
    weights: Sequence[float] | None = None
    """How much each input counts. By default they all count the same."""


@dataclass(frozen=True)
class WholeSetMetric:
    """A metric that is no average over inputs, such as AUC. The gate asks what fraction of the reference's is kept."""

    metric: str
    ours: Callable[[NDArray[np.int64]], float]
    theirs: Callable[[NDArray[np.int64]], float]
    """Each takes how many times a bootstrap has drawn each input, and returns its model's metric, or NaN."""
    inputs: int
    rarest: int
    """How many inputs the metric rests on, such as the positives. Each can move it by about one part in that many."""


@dataclass(frozen=True)
class Agreement:
    """For each input, how like the reference's answer ours is, from 0 to 1. It needs no labels."""

    measure: str
    values: Sequence[float]
    limit: Literal["agreement", "cosine"] = "agreement"
    """The setting of the gate that the mean must reach."""


@dataclass(frozen=True)
class ExpectedLoss:
    """For each input, the fraction of the reference's metric that ours probably loses there. It needs no labels."""

    metric: str
    losses: NDArray[np.float64]
    weights: NDArray[np.float64]
    """How much of the metric rests on each input."""

    @classmethod
    def of(cls, metric: str, losses: ArrayLike, weights: ArrayLike = 1) -> Self:
        return cls(metric, *np.broadcast_arrays(np.asarray(losses, np.float64), np.asarray(weights, np.float64)))

    @property
    def value(self) -> float:
        total = self.weights.sum()
        return float(self.losses @ self.weights / total) if total else 0.0


class Tally(NamedTuple):
    """A metric that counts the classes that are given rightly, so that an input on which two models agree adds nothing
    to their difference."""

    metric: str
    only: int | None = None
    """The one class that counts, if not all do."""
    of_false: bool = False
    """Whether what counts is each further false class, as a right one that is lost."""


Comparison: TypeAlias = RightAnswers | WholeSetMetric | Agreement
