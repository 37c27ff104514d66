"""What the tasks that give each class a score have in common."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.outputs import LOGITS, Outputs
from deploykit.common.core.tensor_names import SCORES_NAME
from deploykit.common.tasks.base import Shown, Task
from deploykit.results import Prediction

Scores: TypeAlias = NDArray[np.floating[Any]]

NEAR_CHANCE = 0.2  # of the way from guessing to being always right

_MAX_PICKED_IN_TURN = 32  # for more classes than this, sorting them all is quicker
_UNDERFLOW = -80  # below this, an exponential no longer fits float32
_TINY = 1e-30


class ScoringTask(Task):
    """An answer is the score of each class."""

    scores_classes = True

    @property
    def served(self) -> dict[str, tuple[int, ...]]:
        return {SCORES_NAME: (len(self.classes.labels),)}

    def answers(self, outputs: Outputs) -> list[Scores]:
        return list(self.scores(outputs))

    def scores(self, outputs: Outputs) -> Scores:
        """Returns one row for each input, and one column for each class."""
        logits = outputs[LOGITS]
        if self.meaning.score == "softmax":
            return softmax(logits)
        if self.meaning.score == "sigmoid":
            return sigmoid(logits.astype(np.float64))  # in float32 all large logits would tie at 1
        return logits

    def show(self, answers: Sequence[Scores], topk: int) -> list[Shown]:
        scores, label_of = np.array(answers), self.classes.labels.__getitem__
        best = best_classes(scores, topk)
        best_scores = scores[np.arange(len(best))[:, None], best]
        return [
            Shown(tuple(map(Prediction, indices, map(label_of, indices), own_scores)))
            for indices, own_scores in zip(best.tolist(), best_scores.tolist(), strict=True)
        ]


def softmax(logits: Scores) -> Scores:
    """Computes the softmax along the last axis."""
    scores: Scores = logits - logits.max(axis=-1, keepdims=True)
    if scores.min(initial=0) < _UNDERFLOW:  # those classes would tie at 0, and lose their order
        scores = scores.astype(np.float64)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores


def sigmoid(logits: Scores) -> Scores:
    """Computes the sigmoid in a form that does not overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def logit(probability: float) -> float:
    """Inverts the sigmoid. It stays finite at 0 and 1."""
    return math.log(max(probability, _TINY) / max(1 - probability, _TINY))


def best_classes(scores: Scores, count: int) -> NDArray[np.intp]:
    """Returns the indices of each row's highest scores, best first. Of equal scores, the lower index comes first."""
    count = min(count, scores.shape[1])
    if count > _MAX_PICKED_IN_TURN:
        return np.argsort(-scores, axis=1, kind="stable")[:, :count]
    remaining, rows = scores.copy(), np.arange(len(scores))
    best = np.empty((len(scores), count), np.intp)
    for rank in range(count):
        best[:, rank] = picked = remaining.argmax(axis=1)
        remaining[rows, picked] = -np.inf
    return best
