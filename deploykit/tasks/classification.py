"""One class for each input. The network returns a logit for each class, and the highest score wins."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.core.classes import Classes
from deploykit.core.outputs import LOGITS, Outputs, OutputSpec, Score
from deploykit.core.tensor_names import SCORES_NAME
from deploykit.results import Prediction
from deploykit.tasks.base import Metrics, Task

Scores: TypeAlias = NDArray[np.floating[Any]]
"""A classifier's answer: the score of each class."""

Ranking: TypeAlias = tuple[int, ...]
"""A classifier's decision: its five best classes, best first."""

_RANKED_CLASSES = 5
_MOST_PICKED_IN_TURN = 32  # for more classes than this, sorting them all is quicker
_UNDERFLOW = -80  # below this, an exponential no longer fits float32
_NEAR_CHANCE = 0.2  # of the way from guessing to being always right


class Classification(Task):
    name = "classification"
    main_metric = "top1"

    def __init__(self, classes: Classes, score: Score = "softmax") -> None:
        super().__init__(classes)
        self.score = score

    @property
    def outputs(self) -> tuple[OutputSpec, ...]:
        return (OutputSpec(name=LOGITS, shape=(len(self.classes.labels),)),)

    def answers(self, outputs: Outputs) -> list[Scores]:
        logits = outputs[LOGITS]
        if self.score == "softmax":
            return list(softmax(logits))
        if self.score == "sigmoid":
            return list(sigmoid(logits.astype(np.float64)))  # in float32 all large logits would tie at 1
        return list(logits)

    def merge(self, answers: Sequence[Scores]) -> Scores:
        if len(answers) == 1:
            return answers[0]
        return np.asarray(np.mean(answers, axis=0))

    def confidence(self, answer: Scores) -> float:
        return float(answer.max())

    def predictions(self, answers: Sequence[Scores], topk: int) -> list[tuple[Prediction, ...]]:
        scores, label_of = np.array(answers), self.classes.labels.__getitem__
        best = best_classes(scores, topk)
        best_scores = scores[np.arange(len(best))[:, None], best]
        return [
            tuple(map(Prediction, indices, map(label_of, indices), own_scores))
            for indices, own_scores in zip(best.tolist(), best_scores.tolist(), strict=True)
        ]

    def served_tensors(self, answers: Sequence[Scores]) -> Outputs:
        return {SCORES_NAME: np.array(answers, np.float32)}

    @property
    def onnx_operator(self) -> str:
        return {"softmax": "Softmax", "sigmoid": "Sigmoid", "none": "Identity"}[self.score]

    def decide(self, answers: Sequence[Scores]) -> list[Ranking]:
        return [tuple(row) for row in best_classes(np.array(answers), _RANKED_CLASSES).tolist()]

    def agree(self, first: Ranking, second: Ranking) -> bool:
        return first[0] == second[0]

    def is_right(self, decision: Ranking, label: int) -> bool:
        return decision[0] == label

    def metrics(self, decisions: Sequence[Ranking | None], labels: Sequence[int]) -> Metrics:
        answered = [(ranking, label) for ranking, label in zip(decisions, labels, strict=True) if ranking]
        return {
            "top1": sum(ranking[0] == label for ranking, label in answered) / len(labels),
            "top5": sum(label in ranking for ranking, label in answered) / len(labels),
        }

    def is_near_chance(self, metrics: Metrics) -> bool:
        chance = 1 / len(self.classes.labels)
        return metrics["top1"] < chance + _NEAR_CHANCE * (1 - chance)

    def doubt_about_labels(self, decisions: Sequence[Ranking | None], labels: Sequence[int]) -> str | None:
        """A low top-1 is more often a mix-up than a bad model, and quantization keeps all of it."""
        count = len(self.classes.labels)
        metrics = self.metrics(decisions, labels)
        top1 = metrics["top1"]
        place_as_text = {number: place for place, number in enumerate(sorted(range(count), key=str))}
        top1_as_text = self.metrics(decisions, [place_as_text[label] for label in labels])["top1"]
        if 1 - top1_as_text < (1 - top1) / 2:
            return (
                f"scores {top1:.1%}, but {top1_as_text:.1%} if the class order is that of the numbers sorted as text "
                "(0, 1, 10, 11, 2, ...), as ImageFolder sorts them. Export it with --labels and a file that lists "
                "the numbers in that order."
            )
        if self.is_near_chance(metrics):
            return (
                f"scores {top1:.1%} on these {len(labels)} inputs, which is near chance ({1 / count:.1%}). "
                "The likely causes are the class order (--labels), the preprocessing (--mean, --std, --resize; "
                "check it with --transform) and the weights."
            )
        return None

    def expected_loss(self, outputs: Outputs, reference: Outputs) -> float:
        """The reference's softmax is taken as the chance that each class is right, so a near tie costs little."""
        chances = softmax(reference[LOGITS].astype(np.float64))
        chosen = outputs[LOGITS].argmax(axis=1)
        expected_right = chances[np.arange(len(chosen)), chosen].sum()
        return 1 - float(expected_right / chances.max(axis=1).sum())

    def describe(self, decision: Ranking) -> str:
        return self.classes.labels[decision[0]]

    def describe_label(self, label: int) -> str:
        return self.classes.labels[label]


def softmax(logits: Scores) -> Scores:
    """Along the last axis."""
    scores: Scores = logits - logits.max(axis=-1, keepdims=True)
    if scores.min(initial=0) < _UNDERFLOW:  # those classes would tie at 0, and lose their order
        scores = scores.astype(np.float64)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores


def sigmoid(logits: Scores) -> Scores:
    """In a form that does not overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def best_classes(scores: Scores, count: int) -> NDArray[np.intp]:
    """For each row, the indices of its highest scores, best first. Of equal scores, the lower index comes first."""
    count = min(count, scores.shape[1])
    if count > _MOST_PICKED_IN_TURN:
        return np.argsort(-scores, axis=1, kind="stable")[:, :count]
    remaining, rows = scores.copy(), np.arange(len(scores))
    best = np.empty((len(scores), count), np.intp)
    for rank in range(count):
        best[:, rank] = picked = remaining.argmax(axis=1)
        remaining[rows, picked] = -np.inf
    return best


def confusions(rankings: Sequence[Ranking | None], labels: Sequence[int]) -> Counter[tuple[int, int]]:
    """How often each true class was taken for each other class."""
    pairs = zip(rankings, labels, strict=True)
    return Counter((label, ranking[0]) for ranking, label in pairs if ranking and ranking[0] != label)
