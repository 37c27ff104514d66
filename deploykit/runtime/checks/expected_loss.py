"""What the gate expects the engine to keep, where right and wrong answers are too few to decide."""

import math
from collections.abc import Sequence

import numpy as np

from deploykit.common.bundle.measurements import Estimate
from deploykit.common.tasks.comparisons import ExpectedLoss

_Z = 1.96  # a 95% interval reaches this many standard errors to each side
# Even from endless inputs, the scores tell a loss only roughly: to this fraction of it, and this much beyond.
_RELATIVE_ERROR = 0.4
_MIN_ERROR = 0.002
_LOSS_FOR_EACH_SQUARE = 0.3  # on photos, against the square of the relative error on generated images


def expected_kept(expected: ExpectedLoss, on_labels: Sequence[Estimate], wanted: float) -> Estimate:
    """Joins the loss that the scores suggest with what labels showed of the same metric, each by its precision."""
    values, errors = [1 - expected.value], [_standard_error(expected)]
    for estimate in on_labels:
        if estimate.metric == expected.metric:
            low, high = estimate.interval
            values.append(estimate.value)
            errors.append(max((high - low) / (2 * _Z), 1e-6))
    weights = 1 / np.square(errors)
    value, error = float(np.average(values, weights=weights)), float(weights.sum() ** -0.5)
    interval = (max(value - _Z * error, 0), min(value + _Z * error, max(value, 1)))
    measure = f"expected {expected.metric} kept"
    return Estimate(
        kind="expected", measure=measure, metric=expected.metric, value=value, interval=interval, wanted=wanted
    )


def distance_for(loss: float) -> float:
    """Returns the relative error on generated images at which about this fraction of a metric is lost."""
    return math.sqrt(loss / _LOSS_FOR_EACH_SQUARE)


def _standard_error(expected: ExpectedLoss) -> float:
    residuals = expected.weights * (expected.losses - expected.value)
    of_sampling = np.sqrt(np.square(residuals).sum()) / max(expected.weights.sum(), 1e-12)
    return float(np.hypot(of_sampling, _RELATIVE_ERROR * expected.value + _MIN_ERROR))
