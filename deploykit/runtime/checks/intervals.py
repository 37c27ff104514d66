"""The gate's statistics: a fraction, its 95% interval, and how many inputs would put the interval on one side.

Every interval is paired: both models see the same resampled inputs, so only their differences add to its width. Each
also allows for half an input more that the engine loses, and half an input that it gains. That is Jeffreys' prior, and
it keeps a few inputs on which the models happen to agree from counting as proof.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.bundle.measurements import Estimate, GateLimits
from deploykit.common.tasks.comparisons import Agreement, Comparison, RightAnswers, WholeSetMetric

MIN_ACCURACY = 0.5  # without labels, the float model is taken to be right at least this often
_DRAWS = 20_000
_RESAMPLINGS = 300
_PRIOR = 0.5
_MAX_INPUTS = 10**6
_GROWTH = 1.15
_ONE_STANDARD_ERROR_BELOW = 0.16

Draws: TypeAlias = Callable[[float], NDArray[np.float64]]
"""Samples the ratio as if the dataset were `scale` times as large."""


def estimate(comparison: Comparison, limits: GateLimits, inputs: int) -> Estimate:
    """Estimates a fraction and its interval. `inputs` counts all data, of which the comparison may use a part."""
    asked = _target_fields(comparison, limits)
    value, draws = _value_and_draws(comparison)

    def estimate_on(total: int) -> Estimate:
        low, high = np.quantile(draws(total / inputs), (0.025, 0.975))
        return Estimate(value=value, interval=(min(low, value), max(high, value)), **asked)

    found = estimate_on(inputs)
    if found.verdict != "warn" or (found.kind == "bound" and value <= found.wanted):
        return found
    total = rounded_up(inputs * _GROWTH)
    while total <= _MAX_INPUTS:
        if estimate_on(total).verdict != "warn":
            return found.model_copy(update={"inputs_to_decide": total})
        total = rounded_up(total * _GROWTH)
    return found


def _target_fields(comparison: Comparison, limits: GateLimits) -> dict[str, Any]:
    """Returns the fields of an estimate that say what is measured and what it must reach."""
    if not isinstance(comparison, Agreement):
        metric = comparison.metric
        return {"kind": "kept", "measure": f"{metric} kept", "metric": metric, "wanted": limits.kept}
    if (wanted := getattr(limits, comparison.limit)) is not None:
        return {"kind": comparison.limit, "measure": comparison.measure, "wanted": wanted}
    # Were every answer that differs a right one lost, the metric would still be kept.
    return {"kind": "bound", "measure": comparison.measure, "wanted": 1 - MIN_ACCURACY * (1 - limits.kept)}


def value_of(comparison: Comparison) -> float:
    """Returns the fraction alone, which costs far less than its interval."""
    if not isinstance(comparison, WholeSetMetric):
        return _value_and_draws(comparison)[0]
    once = np.ones(comparison.inputs, np.int64)
    ours, theirs = comparison.ours(once), comparison.theirs(once)
    return ours / theirs if theirs else 1.0  # nothing can be lost of nothing


def cautious_value(comparison: Comparison) -> float:
    """Returns the fraction less one standard error."""
    return float(np.quantile(_value_and_draws(comparison)[1](1), _ONE_STANDARD_ERROR_BELOW))


def _value_and_draws(comparison: Comparison) -> tuple[float, Draws]:
    if isinstance(comparison, Agreement):
        return _mean_agreement(comparison)
    if isinstance(comparison, RightAnswers):
        return _kept_answers(comparison)
    return _kept_metric(comparison)


def _kept_answers(answers: RightAnswers) -> tuple[float, Draws]:
    """Estimates the fraction of right answers kept. The inputs that only one model gets right decide it."""
    weights = answers.weights or [1.0] * len(answers.ours)
    totals, squares = defaultdict[tuple[bool, bool], float](float), defaultdict[tuple[bool, bool], float](float)
    for (ours, theirs, weight), count in Counter(zip(answers.ours, answers.theirs, weights, strict=True)).items():
        totals[ours, theirs] += count * weight
        squares[ours, theirs] += count * weight**2
    both, gained, lost = (True, True), (True, False), (False, True)

    def draws(scale: float) -> NDArray[np.float64]:
        random, heaviest = np.random.default_rng(0), max(weights)
        drawn = {}
        for kind in (both, gained, lost):  # each sum is drawn from the gamma distribution of its mean and variance
            mean = scale * totals[kind] + _PRIOR * heaviest
            variance = scale * squares[kind] + _PRIOR * heaviest**2
            drawn[kind] = random.gamma(mean**2 / variance, variance / mean, _DRAWS)
        return (drawn[both] + drawn[gained]) / (drawn[both] + drawn[lost])

    return (totals[both] + totals[gained]) / (totals[both] + totals[lost]), draws


def _kept_metric(metric: WholeSetMetric) -> tuple[float, Draws]:
    """Estimates the fraction kept by the bootstrap. More inputs would narrow its spread by their square root."""
    value = value_of(metric)
    random = np.random.default_rng(0)
    resamplings = (random.multinomial(metric.inputs, [1 / metric.inputs] * metric.inputs) for _ in range(_RESAMPLINGS))
    pairs = [(metric.ours(times_drawn), metric.theirs(times_drawn)) for times_drawn in resamplings]
    ratios = [own / other for own, other in pairs if other > 0 and np.isfinite(own)]
    spread = random.choice(np.array(ratios or [value]) - value, _DRAWS)
    gained, lost = random.gamma(_PRIOR, size=(2, _DRAWS))

    def draws(scale: float) -> NDArray[np.float64]:
        inputs = scale * metric.rarest
        return np.asarray((value + spread / np.sqrt(scale)) * (inputs + gained) / (inputs + lost))

    return value, draws


def _mean_agreement(agreement: Agreement) -> tuple[float, Draws]:
    values = np.clip(np.array(agreement.values, np.float64), 0, 1)
    same, different = values.sum(), (1 - values).sum()
    mean = float(values.mean())
    # Values between 0 and 1 vary less than a yes or no of the same mean does, so each tells as much as several.
    worth = 1.0
    if 0 < mean < 1 and len(values) > 1:
        worth = mean * (1 - mean) / max(values.var(), mean * (1 - mean) / len(values))

    def draws(scale: float) -> NDArray[np.float64]:
        random = np.random.default_rng(0)
        agreeing, differing = (random.gamma(scale * worth * total, 1 / worth, _DRAWS) for total in (same, different))
        prior_agreeing, prior_differing = random.gamma(_PRIOR, size=(2, _DRAWS))
        return np.asarray((agreeing + prior_agreeing) / (agreeing + differing + prior_agreeing + prior_differing))

    return mean, draws


def rounded_up(count: float) -> int:
    """Rounds up to two significant digits."""
    step: int = 10 ** max(0, len(str(int(count))) - 2)
    return (int(count) // step + 1) * step
