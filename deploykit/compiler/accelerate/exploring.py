"""Spends the search's time: first on input sizes and cuts, and then on training the most promising of those."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from deploykit.compiler.accelerate.rewrites import Candidate, resized, size_at
from deploykit.compiler.accelerate.search import Choice, Search, Trial
from deploykit.compiler.accelerate.trials import Trials
from deploykit.errors import DeploykitError, ModelError, first_line
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_SIDES = (4, 5, 6, 8, 10, 11, 12, 13, 14)  # in fourteenths of the full model's; of 224 they are 64, 80, 96 and so on
_LEAST_SIDE_TO_LOCATE = 8
_TIME_TO_SCREEN = 0.4  # of the whole, if training follows
_MOST_TRAINED = 3
# For each further answer that differs from the full model's, a cascade must hand on about this many more inputs.
_HANDED_ON_PER_DIFFERENCE, _AFTER_TRAINING = 4.0, 2.5


@dataclass
class Exploration:
    """Tries candidates until the deadline, and keeps what it found."""

    trials: Trials
    search: Search
    deadline: float
    tried: dict[Trial, list[Choice]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    """A sentence for each candidate that was not tried, with the reason."""
    chosen: Choice | None = None
    """What the bundle holds, once the gate has passed it."""
    _safe: dict[Trial, Choice | None] = field(default_factory=dict)

    def screen(self, start: Candidate, learns: bool) -> None:
        """Tries ever larger inputs, until a larger one could not win."""
        now, full = time.monotonic(), self.trials.full_size
        deadline = now + (_TIME_TO_SCREEN if learns else 1) * (self.deadline - now)
        least_time = 0.0  # for each pixel
        least = _LEAST_SIDE_TO_LOCATE if start.model.task.meaning.locates else 0
        sizes = [size_at(start, side / 14, full) for side in _SIDES if side >= least]
        own = start.model.spec  # a student may run at no other size
        for height, width in dict.fromkeys([*sizes, (own.height, own.width)]):
            is_full_size = (height, width) == (full.height, full.width)
            if (is_full_size and not learns) or least_time * height * width > self._time_to_beat():
                break
            if time.monotonic() > deadline and self.tried:
                self._skip(f"{height}x{width} and larger", f"the time was up; raise {flag('search_minutes')}")
                break
            try:
                found = self._try(resized(start, height, width), with_cuts=learns)
            except ModelError as error:
                self._skip(f"{height}x{width}", first_line(error))
                continue
            least_time = min(found, key=self._promise).time / (height * width)

    def train(self, teach: Callable[[Candidate, float], Candidate]) -> None:
        """Trains the most promising candidate, and then those of other sizes for as long as each can take as long."""
        by_size: dict[int, Trial] = {}
        for trial in sorted(self.tried, key=self._promise):
            by_size.setdefault(trial.candidate.model.spec.height, trial)
        took = 0.0
        for trial in list(by_size.values())[:_MOST_TRAINED]:
            start = time.monotonic()
            if start + took < self.deadline and trial.time < self._time_to_beat():
                log.info("  Training %s.", trial.candidate)
                try:
                    self._try(teach(trial.candidate, self.deadline), with_cuts=False)
                except (DeploykitError, RuntimeError, ValueError) as error:  # the user's module may not train
                    self._skip(f"training {trial.candidate}", first_line(error))
                took = time.monotonic() - start

    def finalists(self) -> list[Trial]:
        """Returns the trials that keep enough at some threshold, with the one that is probably fastest first."""
        return sorted((trial for trial in self.tried if self._safe[trial]), key=self._expected_time)

    def _promise(self, trial: Trial) -> float:
        """Guesses the time of its cascade once it is trained."""
        return trial.time + _AFTER_TRAINING * self.search.difference(trial)

    def _time_to_beat(self) -> float:
        return min(map(self._expected_time, self.finalists()), default=math.inf)

    def _expected_time(self, trial: Trial) -> float:
        """Among many trials, some hand on few inputs by luck. So their difference from the full model counts too."""
        safe = self._safe[trial]
        assert safe is not None
        if trial.candidate.model.task.scores_classes:
            return trial.time + (safe.handed_on + _HANDED_ON_PER_DIFFERENCE * self.search.difference(trial)) / 2
        return trial.time

    def _try(self, candidate: Candidate, with_cuts: bool) -> list[Trial]:
        found = self.trials.of(candidate, with_cuts)
        for trial in found:
            self.tried[trial] = self.search.choices(trial)
            self._safe[trial] = next(iter(self.search.safe(self.tried[trial])), None)
        speedups = [choice.speedup for trial in found if (choice := self._safe[trial])]
        verdict = f"about {max(speedups):.1f} times as fast" if speedups else "it does not keep enough"
        log.info("  Tried %s: %s.", candidate, verdict)
        return found

    def _skip(self, what: str, reason: str) -> None:
        self.skipped.append(f"Not tried: {what}, since {reason}.")
        log.info("  %s", self.skipped[-1])
