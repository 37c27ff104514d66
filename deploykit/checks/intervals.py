"""The gate's statistics: a share, its 95% interval, and how many inputs would put the interval on one side.

Intervals come from Jeffreys' prior on the counts, which keeps its width when a count is zero.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.measurements import Estimate, GateLimits

_DRAWS = 20_000
_MOST_INPUTS = 10**6
_GROWTH = 1.15

Values = NDArray[np.float64]


def kept_gate(right: Sequence[bool], float_right: Sequence[bool], wanted: GateLimits) -> Estimate:
    """Paired: what decides is the inputs that only one of the two gets right."""
    pairs = list(zip(right, float_right, strict=True))
    counts = [pairs.count(pair) for pair in ((True, True), (True, False), (False, True))]

    def kept(parts: Values) -> Values:
        both, gained, lost = parts
        return np.asarray((both + gained) / (both + lost))

    return _gate("top-1 kept", counts, kept, wanted.kept, len(pairs))


def agreement_gate(same: Sequence[bool], wanted: GateLimits) -> Estimate:
    def agreeing(parts: Values) -> Values:
        return np.asarray(parts[0] / parts.sum(axis=0))

    return _gate("agreement", [sum(same), len(same) - sum(same)], agreeing, wanted.agreement, len(same))


def _gate(
    measure: Literal["top-1 kept", "agreement"],
    counts: Sequence[int],
    share_of: Callable[[Values], Values],
    wanted: float,
    inputs: int,
) -> Estimate:
    value = float(share_of(np.array(counts, np.float64)))

    def gate_on(total: int) -> Estimate:
        """As if `total` inputs had fallen as these did."""
        draws = np.random.default_rng(0).dirichlet(np.multiply(counts, total / inputs) + 0.5, _DRAWS)
        low, high = np.quantile(share_of(draws.T), (0.025, 0.975))
        return Estimate(measure=measure, value=value, interval=(min(low, value), max(high, value)), wanted=wanted)

    gate = gate_on(inputs)
    if gate.verdict != "warn":
        return gate
    total = inputs
    while (total := _rounded_up(total * _GROWTH)) <= _MOST_INPUTS:
        if gate_on(total).verdict != "warn":
            return gate.model_copy(update={"inputs_to_decide": total})
    return gate


def _rounded_up(count: float) -> int:
    """To two significant digits."""
    step: int = 10 ** max(0, len(str(int(count))) - 2)
    return (int(count) // step + 1) * step
