"""Spends the search's time: first on input sizes and cuts, and then on training the most promising of those."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from deploykit.compiler.accelerate.rewrites import Candidate, resized, size_at
from deploykit.compiler.accelerate.search import Choice, Search, Trial
from deploykit.compiler.accelerate.trials import Trials
from deploykit.errors import DeploykitError, ModelError, first_line
from deploykit.spelling import flag

log = logging.getLogger(__name__)

# Sides in fourteenths of the full model's. Of 224, the first is 128.
_DOWNWARDS, _UPWARDS = (8, 6, 5, 4), (9, 10, 11, 12, 13, 14)
_TIME_TO_SCREEN = 0.5  # of the whole, if training follows
_SLOWEST_RESERVE = 1.4  # times the best candidate's time; the gate may reject that one
_MOST_TRAINED = 3
_HANDED_ON_PER_DIFFERENCE = 4  # so many more inputs, for each further answer that differs from the full model's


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
    _safe: dict[Trial, Choice] = field(default_factory=dict)
    """The fastest choice of each trial that keeps enough."""

    def screen(self, start: Candidate, learns: bool) -> None:
        """Tries ever smaller inputs while they do better, and then ever larger ones while they could win."""
        now, full, own = time.monotonic(), self.trials.full_size, start.model.spec
        training_starts = now + (_TIME_TO_SCREEN if learns else 1) * (self.deadline - now)
        seen = set() if learns else {(full.height, full.width)}

        def best_at(size: tuple[int, int]) -> Trial | None:
            if size in seen:
                return None
            seen.add(size)
            if self.tried and time.monotonic() > (training_starts if self._safe else self.deadline):
                self._skip("{}x{}".format(*size), f"the time was up; raise {flag('search_minutes')}")
                return None
            try:
                candidate = resized(start, *size, reduced_decoding=learns)
                return min(self._add(candidate, self.trials.of(candidate, learns)), key=self._promise)
            except ModelError as error:
                self._skip("{}x{}".format(*size), first_line(error))
                return None

        for side in _DOWNWARDS:
            best = best_at(size_at(start, side / 14, full))
            if best and (not self._safe or best is not min(self.tried, key=self._promise)):
                break
        # A student may run at no other size than its own.
        for height, width in [*(size_at(start, side / 14, full) for side in _UPWARDS), (own.height, own.width)]:
            if not self._safe or self._could_win_at(height * width):
                best_at((height, width))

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
                    (taught,) = self.trials.of(teach(trial.candidate, self.deadline), with_cuts=False)
                    self._add(taught.candidate, [replace(taught, time=trial.time)])
                except (DeploykitError, RuntimeError, ValueError) as error:  # the user's module may not train
                    self._skip(f"training {trial.candidate}", first_line(error))
                took = time.monotonic() - start

    def finalists(self) -> list[Trial]:
        """Returns the trials that keep enough, with the one that is probably fastest first.

        Among many trials, some hand on few inputs by luck. So their difference from the full model counts too.
        """
        return sorted(self._safe, key=lambda trial: self._promise(trial) + 1 / self._safe[trial].speedup)

    def _promise(self, trial: Trial) -> float:
        """Guesses the time of its cascade, without labels. A task without a confidence hands nothing on."""
        if not trial.candidate.model.task.scores_classes:
            return trial.time + (trial not in self._safe) * (1 + self.search.difference(trial))
        return trial.time + _HANDED_ON_PER_DIFFERENCE * self.search.difference(trial)

    def _could_win_at(self, pixels: int) -> bool:
        best = self.finalists()[0]
        spec = best.candidate.model.spec
        return best.time * pixels / (spec.height * spec.width) < _SLOWEST_RESERVE * self._time_to_beat()

    def _time_to_beat(self) -> float:
        return min((1 / choice.speedup for choice in self._safe.values()), default=math.inf)

    def _add(self, candidate: Candidate, found: list[Trial]) -> list[Trial]:
        for trial in found:
            self.tried[trial] = self.search.choices(trial)
            if safe := self.search.safe(self.tried[trial]):
                self._safe[trial] = safe[0]
        if safe := [self._safe[trial] for trial in found if trial in self._safe]:
            best = max(safe, key=lambda choice: choice.speedup)
            handed_on = f" if it hands on {best.handed_on:.0%}" if best.handed_on else ""
            log.info("  Tried %s: it keeps enough%s.", best.trial.candidate, handed_on)
        else:
            log.info("  Tried %s: it does not keep enough.", candidate)
        return found

    def _skip(self, what: str, reason: str) -> None:
        self.skipped.append(f"Not tried: {what}, since {reason}.")
        log.debug("  %s", self.skipped[-1])
