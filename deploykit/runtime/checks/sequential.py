"""The gate's statistics for a pool in which only the inputs that differ are labelled, and as few of them as will do.

It is a test by betting (Waudby-Smith and Ramdas, "Estimating means of bounded random variables by betting"). Input i
changes the number of right answers by y_i, from -1 to 1, and the float model gave g_i answers there. Were the engine
to lose a share `a` of those answers or more, the wealth

    W_t = mean over the bets b of  product over i <= t of  1 + b * (y_i + a * g_i)

could not be expected to grow, so by Ville's inequality it would ever reach 1 / RISK with a chance of at most RISK. That
is a chance over the drawing of the pool as well. Where few inputs differ, Poisson's bound on the number of losses is
tighter, so that takes as much of the risk again.

An input without a label is given its worst y_i, which only lowers each W_t and raises that number. So the bound holds
whichever inputs are labelled or skipped, for whatever reason, and whenever that stops.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deploykit.common.bundle.measurements import Level
from deploykit.runtime.checks.intervals import MIN_ACCURACY

Values = NDArray[np.float64]

_RISK, _RISK_OF_LEVEL = 0.01, 0.005  # 1% + 1% + 0.5% lie on one side of a 95% interval
_ROOT_MARGIN = 1.2  # the root of a Poisson count has a deviation of 1/2, so this leaves less than RISK
_BETS = np.array([0.05, 0.1, 0.2, 0.4, 0.6, 0.85])[:, None]  # the more inputs differ, the smaller the best one
_GOAL = np.log(len(_BETS) / _RISK)
_HALVINGS = 18


class Changes(NamedTuple):
    """For each input of the pool, the least and the most that y can be, and g."""

    worst: Values
    best: Values
    given: Values

    def kept(self, levels: tuple[float, float]) -> tuple[float, float]:
        """Returns the 95% interval of the fraction kept, if the share of float's right answers lies in `levels`."""
        by_count = (np.sqrt(self._losses + 1) + _ROOT_MARGIN) ** 2 / max(self.given.sum(), 1)
        most = min(by_count, _least_refuted(self.worst, self.given))
        least = -_least_refuted(-self.best, self.given)
        high = max(1 - least / level for level in levels)
        return max(0, min(high, *(1 - most / level for level in levels))), max(0, high)

    @property
    def _losses(self) -> float:
        return -float(np.minimum(self.worst, 0).sum())

    def excess_losses(self, allowed: float) -> float:
        """Returns how many of the possible losses must prove to be none, for their count to refute `allowed`."""
        return self._losses + 1 - max(0, float(np.sqrt(allowed * self.given.sum())) - _ROOT_MARGIN) ** 2

    def inputs_to_pass(self, allowed: float, settled: int, unknown: "Changes") -> float:
        """Estimates how many inputs refute a loss of `allowed`, if gains and losses are even after the `settled` ones.

        `unknown` has the changes without any label. The result is infinite if no number of inputs would do.
        """
        wealth = _log_gains(self.worst[:settled], self.given[:settled], allowed).sum(axis=1)
        growth = np.mean([_log_gains(side, self.given, allowed) for side in unknown[:2]], axis=(0, 2))
        return settled + float(np.min((_GOAL - wealth)[growth > 0] / growth[growth > 0], initial=np.inf))


def level_range(level: Level | None, share_given: float | None = None) -> tuple[float, float]:
    """Bounds the share of the float model's answers that are right.

    `share_given` is how often it gives the one class that counts, in the pool. Where a class is rarer there than among
    the labelled inputs, false alarms are a larger part of its answers.
    """
    if level is None or not level.given:
        return MIN_ACCURACY, 1
    random, wrong = np.random.default_rng(0), level.given - level.right
    low = np.quantile(random.beta(level.right + 1e-9, wrong + 1, 5000), _RISK_OF_LEVEL)  # Clopper and Pearson's
    high = float(np.quantile(random.beta(level.right + 1, wrong + 1e-9, 5000), 1 - _RISK_OF_LEVEL))
    rarer = 1.0
    if share_given is not None:
        odds = level.given / max(level.inputs - level.given, 1)
        rarer, high = max(1, odds * (1 - share_given) / max(share_given, 1e-9)), 1
    # A few labels that do not speak against what is assumed without any must not count for less than none.
    least = MIN_ACCURACY if 1 - rarer * wrong / level.given >= MIN_ACCURACY else 1e-3
    return max(1 - rarer * (1 - float(low)), least), high


def _log_gains(changes: Values, given: Values, loss: float) -> Values:
    """Returns the logarithm of each bet's factor at each input. Where it could fall below 0, the stake is smaller."""
    return np.asarray(np.log1p(_BETS * (changes + loss * given) / (1 + max(0, -loss))))


def _least_refuted(changes: Values, given: Values) -> float:
    """Finds the least loss at which the wealth reaches its goal."""
    # Neighbours that are alike are taken together, so the cost follows the number of differences.
    starts = np.flatnonzero(np.r_[True, (np.diff(changes) != 0) | (np.diff(given) != 0)])
    counts = np.diff(starts, append=len(changes))
    low, high = -1.0, 1.0
    for _ in range(_HALVINGS):
        loss = (low + high) / 2
        wealth = np.cumsum(counts * _log_gains(changes[starts], given[starts], loss), axis=1)
        if np.logaddexp.reduce(wealth).max() >= _GOAL:
            high = loss
        else:
            low = loss
    return high
