"""Chooses how many inputs a candidate hands on. It is a pure function of the candidates' answers and times."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from deploykit.common.tasks.base import Answer, Decision, Decisions, Label, Task
from deploykit.common.tasks.comparisons import Comparison
from deploykit.compiler.accelerate.rewrites import Candidate
from deploykit.runtime.checks.intervals import cautious_value, value_of

LEAST_SPEEDUP = 1.05
"""A smaller gain is within the noise of timing, and not worth a second network."""

_SHARES_HANDED_ON = (0, 0.02, 0.04, 0.07, 0.1, 0.13, 0.16, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6)
_UNSURE = -1.0  # is below every threshold


@dataclass(eq=False)
class Trial:
    """What a candidate made of the inputs that it is judged on, by their positions."""

    candidate: Candidate
    time: float = 1
    """From file to answer, as a fraction of the full model's."""
    decisions: dict[int, Decision] = field(default_factory=dict)
    confidences: dict[int, float] = field(default_factory=dict)
    """An input that is missing here is always handed on."""

    def record(self, position: int, answer: Answer | None) -> None:
        if answer is not None:
            task = self.candidate.model.task
            (self.decisions[position],) = task.decide([answer])
            self.confidences[position] = task.confidence(answer)


@dataclass(frozen=True)
class Choice:
    """A candidate that hands the inputs below `min_confidence` on to the full model."""

    trial: Trial
    min_confidence: float
    handed_on: float
    kept: float
    """The least of the gated measures."""

    @property
    def speedup(self) -> float:
        return 1 / (self.trial.time + self.handed_on)


@dataclass(frozen=True)
class Search:
    task: Task
    reference: Decisions
    """The float model's, for each input that candidates are judged on."""
    labels: Sequence[Label] | None
    """Without labels, every answer that differs from the reference's counts as lost."""
    keep: float

    def can_show_keep(self) -> bool:
        """Tells whether there are so many inputs that the reference itself would qualify."""
        return self._is_safe(self.reference)

    def difference(self, trial: Trial) -> float:
        """Returns how far its answers are from the reference's. That is far steadier than what labels show."""
        return 1 - min(map(value_of, self.task.compare_without_labels(self._decisions(trial, 0), self.reference)))

    def choices(self, trial: Trial) -> list[Choice]:
        """Scores a trial with each share of the inputs handed on, while it gains time. The fastest is first."""
        confidences, choices = self._confidences(trial), []
        thresholds = (np.quantile(confidences, share) if share else 0 for share in _SHARES_HANDED_ON)
        for threshold in sorted({max(0.0, float(each)) for each in thresholds}):
            handed_on = float(np.mean(confidences < threshold))
            if (trial.time + handed_on) * LEAST_SPEEDUP <= 1:
                kept = min(map(value_of, self._compare(self._decisions(trial, threshold))))
                choices.append(Choice(trial, threshold, handed_on, kept))
        return choices

    def safe(self, choices: Sequence[Choice]) -> Sequence[Choice]:
        """Returns a trial's choices from the fastest that keeps enough.

        Of many choices, some keep enough by luck. So one counts only if it still does at one standard error below its
        figure, and if every more cautious one keeps enough too.
        """
        for position, choice in enumerate(choices):
            keep_enough = all(each.kept >= self.keep for each in choices[position:])
            if keep_enough and self._is_safe(self._decisions(choice.trial, choice.min_confidence)):
                return choices[position:]
        return ()

    def _confidences(self, trial: Trial) -> NDArray[np.float64]:
        return np.array([trial.confidences.get(position, _UNSURE) for position in range(len(self.reference))])

    def _decisions(self, trial: Trial, threshold: float) -> Decisions:
        """Returns the cascade's decisions, with the reference in place of the full engine, which the gate runs."""
        is_sure = self._confidences(trial) >= threshold
        return [trial.decisions[at] if is_sure[at] else full for at, full in enumerate(self.reference)]

    def _is_safe(self, decisions: Decisions) -> bool:
        return all(cautious_value(comparison) >= self.keep for comparison in self._compare(decisions))

    def _compare(self, decisions: Decisions) -> Sequence[Comparison]:
        if self.labels is not None:
            on_labels = self.task.compare_on_labels(decisions, self.reference, self.labels, self.task)
            if on_labels:
                return on_labels
        return self.task.compare_without_labels(decisions, self.reference)
