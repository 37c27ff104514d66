"""Chooses a candidate and a threshold. It is a pure function of the candidates' cached answers and times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from deploykit.common.tasks.base import Decisions, Label, Task
from deploykit.common.tasks.comparisons import Comparison
from deploykit.compiler.accelerate.candidates import Candidate
from deploykit.runtime.checks.intervals import cautious_value, value_of

LEAST_SPEEDUP = 1.05
"""A smaller gain is within the noise of timing, and not worth a second network."""

_SHARES_HANDED_ON = (0, 0.02, 0.04, 0.07, 0.1, 0.13, 0.16, 0.2, 0.25, 0.3, 0.4, 0.5)
_MORE_HANDED_ON = (0.1, 0.25)  # by the two safer choices that follow the fastest
_TIE = 1.03


@dataclass(frozen=True)
class Trial:
    """What a candidate made of the search's inputs."""

    candidate: Candidate
    decisions: Decisions
    confidences: NDArray[np.float64]
    time: float
    """From file to answer, as a fraction of plain int8's."""


@dataclass(frozen=True)
class Choice:
    """A candidate that hands the inputs below `min_confidence` on to the full model."""

    trial: Trial
    min_confidence: float
    kept: float
    """The least of the gated measures, on the search's inputs."""

    @property
    def is_handed_on(self) -> NDArray[np.bool_]:
        return self.trial.confidences < self.min_confidence

    @property
    def handed_on(self) -> float:
        return float(self.is_handed_on.mean())

    @property
    def speedup(self) -> float:
        return 1 / (self.trial.time + self.handed_on)


@dataclass(frozen=True)
class Search:
    task: Task
    reference: Decisions
    labels: Sequence[Label] | None
    """Without labels, every answer that differs from the reference's counts as lost."""
    keep: float

    def can_show_keep(self) -> bool:
        """Whether there are so many inputs that the reference itself would qualify."""
        return self._is_safe(self.reference)

    def choices(self, trial: Trial) -> list[Choice]:
        """The candidate at each threshold that leaves it faster than plain int8, the fastest first."""
        thresholds = sorted({_threshold(trial, share) for share in _SHARES_HANDED_ON})
        return [self._at(trial, threshold) for threshold in thresholds if _is_faster(trial, threshold)]

    def best(self, choices_of_trials: Sequence[Sequence[Choice]]) -> Choice | None:
        """The fastest choice that keeps enough, or the simplest of those that are nearly as fast.

        Of many choices, some keep enough by luck. So a choice counts only if it still does at one standard error
        below its figure, and if the same candidate also does at every safer threshold.
        """
        promising = [
            choice
            for choices in choices_of_trials
            for position, choice in enumerate(choices)
            if all(safer.kept >= self.keep for safer in choices[position:])
        ]
        tied: list[Choice] = []
        for choice in sorted(promising, key=lambda choice: -choice.speedup):
            if tied and choice.speedup * _TIE < tied[0].speedup:
                break
            if self._is_safe(self._decisions(choice)):
                tied.append(choice)
        return min(tied, key=_complexity, default=None)

    def safer_than(self, choice: Choice) -> list[Choice]:
        """The same candidate with more inputs handed on, for when the gate rejects `choice`."""
        trial = choice.trial
        thresholds = sorted({_threshold(trial, min(1, choice.handed_on + more)) for more in _MORE_HANDED_ON})
        higher = [threshold for threshold in thresholds if threshold > choice.min_confidence]
        return [self._at(trial, threshold) for threshold in higher if _is_faster(trial, threshold)]

    def _at(self, trial: Trial, min_confidence: float) -> Choice:
        choice = Choice(trial, min_confidence, kept=0)
        return replace(choice, kept=min(map(value_of, self._compare(self._decisions(choice)))))

    def _decisions(self, choice: Choice) -> Decisions:
        """The reference stands in for the full int8 model. The gate then measures the real one."""
        rows = zip(choice.is_handed_on, self.reference, choice.trial.decisions, strict=True)
        return [full if is_handed_on else cheap for is_handed_on, full, cheap in rows]

    def _is_safe(self, decisions: Decisions) -> bool:
        return all(cautious_value(comparison) >= self.keep for comparison in self._compare(decisions))

    def _compare(self, decisions: Decisions) -> Sequence[Comparison]:
        if self.labels is not None:
            on_labels = self.task.compare_on_labels(decisions, self.reference, self.labels, self.task)
            if on_labels:
                return on_labels
        return self.task.compare_without_labels(decisions, self.reference)


def _threshold(trial: Trial, share: float) -> float:
    """The confidence that this share of the inputs is below."""
    if share == 0:
        return 0.0
    return float(np.quantile(trial.confidences, share))


def _is_faster(trial: Trial, min_confidence: float) -> bool:
    return Choice(trial, min_confidence, kept=0).speedup >= LEAST_SPEEDUP


def _complexity(choice: Choice) -> int:
    return choice.trial.candidate.rewrites + (choice.handed_on > 0)
