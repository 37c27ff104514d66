"""One class for each input. The network returns a logit for each class, and the highest score wins."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deploykit.common.tasks.base import Decisions, Metrics, Scorecard, Task, causes_of_chance, positions_by_label
from deploykit.common.tasks.comparisons import Agreement, Comparison, ExpectedLoss, RightAnswers, Tally
from deploykit.common.tasks.score_shift import Logits, log_odds, log_scores, score_shifts
from deploykit.common.tasks.scores import NEAR_CHANCE, Scores, ScoringTask, best_classes
from deploykit.spelling import flag

_RANKED_CLASSES = 5


class Ranking(NamedTuple):
    """A classifier's decision: its five best classes, best first."""

    classes: tuple[int, ...]
    scores: tuple[float, ...]


class Classification(ScoringTask):
    name = "classification"
    main_metric = "top1"
    tallies = (Tally("top-1"),)

    def confidence(self, answer: Scores) -> float:
        return float(answer.max())

    def decide(self, answers: Sequence[Scores]) -> list[Ranking]:
        return rankings(answers)

    def agree(self, first: Ranking, second: Ranking) -> bool:
        return first.classes[0] == second.classes[0]

    def metrics(self, decisions: Decisions, labels: Sequence[int]) -> Metrics:
        balanced = np.average(_right(decisions, labels), weights=_class_weights(labels))
        return top_metrics(decisions, labels) | {"balanced": float(balanced)}

    def by_class(self, decisions: Decisions, labels: Sequence[int]) -> dict[int, Scorecard]:
        evaluations = {}
        for label, positions in positions_by_label(labels).items():
            own = [decisions[position] for position in positions]
            evaluations[label] = Scorecard.of(decisions, positions, top_metrics(own, [label] * len(own)))
        return evaluations

    def compare_on_labels(
        self, ours: Decisions, theirs: Decisions, labels: Sequence[int], their_task: Task
    ) -> list[Comparison]:
        """Compares top-1, and the mean recall of the classes, since top-1 hardly notices the loss of a rare one."""
        our_right, their_right = _right(ours, labels), _right(theirs, labels)
        if not any(their_right):
            return []
        comparisons: list[Comparison] = [RightAnswers("top-1", our_right, their_right)]
        weights = _class_weights(labels)
        if len(set(weights)) > 1:  # with classes of one size, the two are the same
            comparisons.append(RightAnswers("mean recall", our_right, their_right, weights))
        return comparisons

    def compare_without_labels(self, ours: Decisions, theirs: Decisions) -> list[Agreement]:
        pairs = zip(ours, theirs, strict=True)
        return [Agreement("agreement", [bool(own and self.agree(own, other)) for own, other in pairs if other])]

    def is_near_chance(self, metrics: Metrics, labels: Sequence[int]) -> bool:
        chance = 1 / len(self.classes.labels)
        return metrics["top1"] < chance + NEAR_CHANCE * (1 - chance)

    def doubt_about_labels(self, decisions: Decisions, labels: Sequence[int]) -> str | None:
        """Explains a low top-1, which is more often a mix-up than a bad model. Quantization keeps all of it."""
        count = len(self.classes.labels)
        metrics = top_metrics(decisions, labels)
        top1 = metrics["top1"]
        place_as_text = {number: place for place, number in enumerate(sorted(range(count), key=str))}
        top1_as_text = top_metrics(decisions, [place_as_text[label] for label in labels])["top1"]
        if 1 - top1_as_text < (1 - top1) / 2:
            return (
                f"scores {top1:.1%}, but {top1_as_text:.1%} if the class order is that of the numbers sorted as text "
                "(0, 1, 10, 11, 2, ...), as ImageFolder sorts them. "
                f"Export it with {flag('labels')} and a file that lists the numbers in that order."
            )
        if self.is_near_chance(metrics, labels):
            return (
                f"scores {top1:.1%} on these {len(labels)} inputs, which is near chance ({1 / count:.1%}). "
                f"{causes_of_chance()}"
            )
        return None

    def expected_loss(self, ours: Sequence[Ranking], theirs: Sequence[Ranking]) -> ExpectedLoss:
        """Compares the scores of the classes that either model ranks."""
        our_classes, their_classes = (np.array([each.classes for each in own]) for own in (ours, theirs))
        classes = np.concatenate([their_classes, our_classes], axis=1)
        is_repeated = np.triu(classes[:, :, None] == classes[:, None, :], 1).any(axis=1)
        logits = (np.where(is_repeated, -np.inf, self._logits_of(classes, own)) for own in (ours, theirs))
        return ExpectedLoss.of("top-1", score_shifts(*logits))

    def _logits_of(self, classes: NDArray[np.intp], decisions: Sequence[Ranking]) -> Logits:
        """Recovers these classes' logits. An unranked one gets the most it can have had: the last ranked one's."""
        ranked, scores = (np.array(part) for part in zip(*decisions, strict=True))
        scores = np.where(classes[:, :, None] == ranked[:, None, :], scores[:, None, :], scores[:, None, -1:]).max(2)
        activation = self.meaning.final_activation or self.meaning.score
        if activation == "none":
            return np.asarray(scores)
        return log_odds(scores) if activation == "sigmoid" else log_scores(scores)

    def class_of(self, decision: Ranking | None) -> int | None:
        return decision.classes[0] if decision else None

    def describe(self, decision: Ranking, reference: Ranking) -> str:
        return self.classes.labels[decision.classes[0]]


def rankings(answers: Sequence[Scores]) -> list[Ranking]:
    scores = np.array(answers)
    best = best_classes(scores, _RANKED_CLASSES)
    rows = zip(best.tolist(), np.take_along_axis(scores, best, axis=1).tolist(), strict=True)
    return [Ranking(tuple(classes), tuple(own_scores)) for classes, own_scores in rows]


def top_metrics(decisions: Decisions, labels: Sequence[int]) -> Metrics:
    answered = [(ranking.classes, label) for ranking, label in zip(decisions, labels, strict=True) if ranking]
    return {
        "top1": sum(classes[0] == label for classes, label in answered) / len(labels),
        "top5": sum(label in classes for classes, label in answered) / len(labels),
    }


def _right(decisions: Decisions, labels: Sequence[int]) -> list[bool]:
    return [
        ranking is not None and ranking.classes[0] == label for ranking, label in zip(decisions, labels, strict=True)
    ]


def _class_weights(labels: Sequence[int]) -> list[float]:
    """Weights the inputs so that each class counts the same."""
    sizes = Counter(labels)
    return [1 / sizes[label] for label in labels]
