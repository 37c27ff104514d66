"""Estimates a classifier's loss of accuracy from how far its scores have moved, without labels.

Few inputs change their class, so counting those takes thousands. But every input's scores move, and the loss grows
with the square of that noise, relative to the lead of the best class. The squared Hellinger distance measures just
this, once both models' logits are scaled to one level of confidence. That scaling makes it the same for a model that
is too sure of itself and for one that was trained with label smoothing.
`benchmarks/gate.py` compares the estimate with real losses.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.tasks.scores import softmax

Logits: TypeAlias = NDArray[np.float64]
"""A row for each input. A column of minus infinity is left out."""

_CONFIDENCE = 0.8  # at this mean score of the best class, the distance is about the fraction of top-1 that is lost
_LOG_GAINS = (-12.0, 12.0)
_BISECTIONS = 24
_SMALLEST_SCORE = 1e-300


def score_shifts(ours: Logits, theirs: Logits) -> NDArray[np.float64]:
    """Returns each input's share of the expected loss, from 0 to 1. The same column is the same class in both."""
    differences = np.sqrt(_at_usual_confidence(ours)) - np.sqrt(_at_usual_confidence(theirs))
    return np.asarray(np.minimum(np.square(differences).sum(axis=1), 1))


def log_odds(scores: NDArray[np.float64]) -> Logits:
    """Inverts a sigmoid."""
    return log_scores(scores) - np.log(np.maximum(1 - scores, np.finfo(np.float64).eps))


def log_scores(scores: NDArray[np.float64]) -> Logits:
    """Inverts a softmax, up to a constant."""
    return np.log(np.maximum(scores, _SMALLEST_SCORE))


def _at_usual_confidence(logits: Logits) -> NDArray[np.float64]:
    low, high = _LOG_GAINS
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        scores = softmax(logits * np.exp(middle))
        if scores.max(axis=1).mean() < _CONFIDENCE:
            low = middle
        else:
            high = middle
    return np.asarray(scores, np.float64)
