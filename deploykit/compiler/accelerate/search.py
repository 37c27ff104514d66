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
_TIE = 1.03  # choices whose speeds are within this factor count as equally fast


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
        """Tells whether there are so many inputs that the reference itself would qualify."""
        return self._is_safe(self.reference)

    def choices(self, trial: Trial, shares: Sequence[float] = _SHARES_HANDED_ON) -> list[Choice]:
        """Scores a trial with each share of the inputs handed on, while it beats plain int8. The fastest is first."""
        thresholds = sorted({float(np.quantile(trial.confidences, share)) if share else 0.0 for share in shares})
        choices = (Choice(trial, threshold, kept=0) for threshold in thresholds)
        return [replace(choice, kept=self._kept(choice)) for choice in choices if choice.speedup >= LEAST_SPEEDUP]

    def best(self, choices_of_trials: Sequence[Sequence[Choice]]) -> Choice | None:
        """Picks the fastest choice that keeps enough, or the simplest of those that are nearly as fast.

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
        """Scores the same candidate with more inputs handed on, for when the gate rejects `choice`."""
        shares = [min(1, choice.handed_on + more) for more in _MORE_HANDED_ON]
        return [safer for safer in self.choices(choice.trial, shares) if safer.min_confidence > choice.min_confidence]

    def _kept(self, choice: Choice) -> float:
        return min(map(value_of, self._compare(self._decisions(choice))))

    def _decisions(self, choice: Choice) -> Decisions:
        """Returns the cascade's decisions, with the reference in place of the full int8 model, which the gate runs."""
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


def _complexity(choice: Choice) -> int:
    return choice.trial.candidate.rewrites + (choice.handed_on > 0)
