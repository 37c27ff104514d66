"""Decides which candidates to try in the time that there is: first sizes, then other rewrites at the best size."""

import logging
import math
import time
from dataclasses import dataclass, field, replace

from deploykit.common.bundle.measurements import Accuracy
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.tasks.base import Task
from deploykit.compiler.accelerate.blocks import least_useful
from deploykit.compiler.accelerate.candidates import Candidate, rewritten, smaller
from deploykit.compiler.accelerate.search import Choice, Search, Trial
from deploykit.compiler.accelerate.trials import CUTS, INPUTS_FOR_EACH_OUTPUT, Trials, survey_of
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.errors import ModelError
from deploykit.spelling import flag

log = logging.getLogger(__name__)

# Fractions of the input's side, the likeliest first. Of 224 they are 160, 128, 176, 96, 144, 192 and 112.
_SIDES = (10 / 14, 8 / 14, 11 / 14, 6 / 14, 9 / 14, 12 / 14, 7 / 14)
_SHARES_DROPPED = (0.25, 0.5)
_MOST_INPUTS = 2000
_TIME_FOR_THE_REFERENCE = 0.35  # of the whole


def explore(
    model: PreparedModel, data: Dataset, plain: Accuracy, network_seconds: float, keep: float, seconds: float
) -> "Exploration":
    """Tries candidates on `data` for about `seconds`.

    Args:
        model: The user's float model.
        data: The inputs to search on.
        plain: What the gate found for plain int8. Only the float model's metric is read from it.
        network_seconds: The full int8 network's time for one row.
        keep: The fraction of each gated metric to keep.
        seconds: The time for the whole search.
    """
    deadline = time.monotonic() + seconds
    data = data.subset(range(min(len(data), _MOST_INPUTS)))
    trials = Trials(model, data, network_seconds, _TIME_FOR_THE_REFERENCE * seconds)
    if _was_trained_on(model.task, trials, plain):
        if trials.allow_for_training_inputs():
            log.info("  The model seems to have been trained on these inputs, so each candidate gets a new head.")
        else:
            log.warning(
                f"The model seems to have been trained on {flag('data')}; inputs that are new to it would find more."
            )
    search = Search(model.task, trials.reference.decisions, trials.data.labels, keep)
    found = Exploration(model, trials, search, deadline, search.can_show_keep())
    if found.has_enough_data:
        found.try_sizes()
        found.try_front_ends()
        found.try_dropping_blocks()
    return found


def _was_trained_on(task: Task, trials: Trials, plain: Accuracy) -> bool:
    """Tells whether the float model does better on the search's inputs than on the gate's, by two standard errors."""
    labels = trials.data.labels
    if labels is None or not plain.float_metrics:
        return False
    name, on_new = next(iter(plain.float_metrics.items()))
    on_these = task.metrics(trials.reference.decisions, labels).get(name, on_new)
    variance = on_new * (1 - on_new) / plain.count + on_these * (1 - on_these) / len(labels)
    return on_these - on_new > 2 * math.sqrt(max(0, variance))


@dataclass
class Exploration:
    """Tries candidates until the deadline, and keeps what it found."""

    model: PreparedModel
    trials: Trials
    search: Search
    deadline: float
    has_enough_data: bool
    tried: list[list[Choice]] = field(default_factory=list)
    """For each trial, its choices."""
    skipped: list[str] = field(default_factory=list)
    """A sentence for each rewrite that was not tried, with the reason."""
    best: Choice | None = None
    chosen: Choice | None = None
    """What the bundle holds, once the gate has passed it."""

    def try_sizes(self) -> None:
        if not self.trials.can_refit:
            needed = INPUTS_FOR_EACH_OUTPUT * self.model.task.meaning.width
            self._skip("cutting the last blocks", f"a new head needs {needed:,} inputs")
        self._add(self.trials.at_full_size())

        too_small = 0.0
        seen = [self.model.spec]
        for side in _SIDES:
            candidate = smaller(self.model, side)
            if side < too_small or candidate.spec in seen or not self._could_win(side):
                continue
            seen.append(candidate.spec)
            if self._try(candidate) is False:
                too_small = side

    def try_front_ends(self) -> None:
        """Tries reduced decoding, and then the model's own crop, each on the best size. Either may gain or lose."""
        side = self._side_of(self.best.trial.candidate) if self.best else max(_SIDES)
        if side == 1:
            return
        self._try(smaller(self.model, side, reduced_decoding=True))
        own_crop = smaller(self.model, side, tight_crop=False)
        if own_crop != smaller(self.model, side):
            self._try(own_crop)

    def try_dropping_blocks(self) -> None:
        whole = replace(self.best.trial.candidate, cut=None) if self.best else self.trials.reference.candidate
        blocks = survey_of(rewritten(self.model, whole), self.trials.data).blocks
        if cut := self.best and self.best.trial.candidate.cut:  # dropping a block after the cut would save nothing
            blocks = blocks[: [block.name for block in blocks].index(cut.block)]
        choices = [dropped for share in _SHARES_DROPPED if (dropped := least_useful(blocks, share))]
        if not choices:
            self._skip("dropping blocks", "too few residual blocks are left in the best candidate")
        for dropped in dict.fromkeys(choices):
            if not self._try(replace(whole, dropped=dropped)):
                break

    def _try(self, candidate: Candidate) -> bool | None:
        """Returns whether it keeps enough at some threshold, or None if it was not tried."""
        if time.monotonic() + self.trials.seconds_of_a_full_pass * self._side_of(candidate) ** 2 > self.deadline:
            self._skip(candidate, f"the time was up; raise {flag('search_minutes')}")
            return None
        try:
            keeps_enough = self._add(self.trials.of(candidate))
        except ModelError as error:
            self._skip(candidate, error)
            return None
        best = self.best
        so_far = f"the best so far is about {best.speedup:.2f} times as fast" if best else "nothing qualifies so far"
        log.info("  Tried %s; %s.", candidate, so_far)
        return keeps_enough

    def _add(self, trials: list[Trial]) -> bool:
        """Records these trials, and returns whether any of them keeps enough."""
        choices = [self.search.choices(trial) for trial in trials]
        self.tried += choices
        self.best = self.search.best(self.tried)
        return any(own[-1].kept >= self.search.keep for own in choices if own)

    def _skip(self, what: object, reason: object) -> None:
        self.skipped.append(f"Not tried: {what}, since {reason}.")
        log.info("  %s", self.skipped[-1])

    def _could_win(self, side: float) -> bool:
        least_depth = min(CUTS) if self.trials.can_refit else 1
        return self.best is None or self.trials.least_time(least_depth * side**2) < 1 / self.best.speedup

    def _side_of(self, candidate: Candidate) -> float:
        return candidate.spec.height / self.model.spec.height
