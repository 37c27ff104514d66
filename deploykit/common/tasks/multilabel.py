"""Any number of tags for each input. The network returns a logit for each tag, which a sigmoid scores by itself."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.tasks.base import Decisions, Metrics, Scorecard, Shown, Task
from deploykit.common.tasks.classification import rankings, top_metrics
from deploykit.common.tasks.comparisons import Agreement, Comparison, ExpectedLoss, Tally, WholeSetMetric
from deploykit.common.tasks.scores import NEAR_CHANCE, Scores
from deploykit.common.tasks.thresholds import FAILED_SCORE, ScoreRanking, YesOrNoTask, point_at

Tags: TypeAlias = NDArray[np.uint8]
"""An input's label: 1 for each tag that it has, and 0 for the others."""


class MultiLabel(YesOrNoTask):
    """An answer and a decision both hold every tag's score."""

    name = "multilabel"
    main_metric = "map"
    label_kind = "tags"
    tallies = (Tally("recall"), Tally("precision", of_false=True))

    def confidence(self, answer: Scores) -> float:
        return float(np.abs(answer - self.threshold).min())

    def show(self, answers: Sequence[Scores], topk: int) -> list[Shown]:
        """Gives the best `topk` tags. If a threshold was set, only those that reach it."""
        best = super().show(answers, topk)
        if self.meaning.threshold is None:
            return best
        return [Shown(tuple(each for each in own.predictions if each.score >= self.threshold)) for own in best]

    def decide(self, answers: Sequence[Scores]) -> Sequence[Scores]:
        return answers

    def agree(self, first: Scores, second: Scores) -> bool:
        return np.array_equal(self.is_present(first), self.is_present(second))

    def scores_and_truth(self, decisions: Decisions, labels: Sequence[Tags]) -> tuple[Scores, NDArray[np.bool_]]:
        return self._matrix(decisions).ravel(), np.array(labels, bool).ravel()

    def metrics(self, decisions: Decisions, labels: Sequence[Tags]) -> Metrics:
        """Computes mAP, the mean over the tags that occur, and the micro-averaged F1, which pools all tags."""
        metrics = {}
        if by_tag := self._rankings(decisions, labels):
            metrics["map"] = _mean_average_precision(by_tag, None)
        metrics["f1"] = point_at(self.threshold, *self.scores_and_truth(decisions, labels)).f1
        if all(tags.sum() == 1 for tags in labels):  # the data is that of a plain classifier
            best = [None if scores is None else rankings([scores])[0] for scores in decisions]
            metrics |= top_metrics(best, [int(tags.argmax()) for tags in labels])
        return metrics

    def by_class(self, decisions: Decisions, labels: Sequence[Tags]) -> dict[int, Scorecard]:
        scores, truth = self._matrix(decisions), np.array(labels, bool)
        evaluations = {}
        for tag, ranking in self._rankings(decisions, labels).items():
            point = point_at(self.threshold, scores[:, tag], truth[:, tag])
            metrics = {"ap": ranking.average_precision(), "precision": point.precision, "recall": point.recall}
            evaluations[tag] = Scorecard.of(decisions, np.flatnonzero(truth[:, tag]), metrics)
        return evaluations

    def compare_on_labels(
        self, ours: Decisions, theirs: Decisions, labels: Sequence[Tags], their_task: Task
    ) -> list[Comparison]:
        our_tags, their_tags = self._rankings(ours, labels), self._rankings(theirs, labels)
        if not their_tags:
            return []
        our_map, their_map = partial(_mean_average_precision, our_tags), partial(_mean_average_precision, their_tags)
        return [WholeSetMetric("mAP", our_map, their_map, len(labels), rarest=int(np.sum(labels)))]

    def compare_without_labels(self, ours: Decisions, theirs: Decisions) -> list[Agreement]:
        """Measures the overlap of tags, without the inputs that neither model tags: they would hide a rare tag."""
        answered = [decision is not None for decision in theirs]
        our_tags, their_tags = (self._matrix(each)[answered] >= self.threshold for each in (ours, theirs))
        both, either = (our_tags & their_tags).sum(axis=1), (our_tags | their_tags).sum(axis=1)
        overlaps = (both[either > 0] / either[either > 0]).tolist()
        return [Agreement("tag overlap", overlaps or [1.0])]  # a single value leaves the gate undecided

    def is_near_chance(self, metrics: Metrics, labels: Sequence[Tags]) -> bool:
        """Compares mAP with that of guessing, which is about the tags' frequency."""
        if "map" not in metrics:
            return False
        frequencies = np.mean(labels, axis=0)
        chance = float(frequencies[frequencies > 0].mean())
        return metrics["map"] < chance + NEAR_CHANCE / 2 * (1 - chance)

    def expected_loss(self, ours: Sequence[Scores], theirs: Sequence[Scores]) -> ExpectedLoss:
        """Takes each tag for a choice between itself and nothing, and weighs an input by its likely tags."""
        own, other = np.clip(ours, 0, 1), np.clip(theirs, 0, 1)
        shifts = np.square(np.sqrt(own) - np.sqrt(other)) + np.square(np.sqrt(1 - own) - np.sqrt(1 - other))
        tags = np.maximum(np.maximum(own, other).sum(axis=1), 1e-12)
        return ExpectedLoss.of("mAP", np.minimum(shifts.sum(axis=1) / tags, 1), tags)

    def classes_of(self, decision: Scores | None) -> frozenset[int]:
        return frozenset(() if decision is None else np.flatnonzero(self.is_present(decision)).tolist())

    def describe(self, decision: Scores, reference: Scores) -> str:
        return self.describe_label(self.is_present(decision).astype(np.uint8), self.classes.labels)

    def describe_label(self, label: Tags, names: Sequence[str]) -> str:
        return ", ".join(names[tag] for tag in np.flatnonzero(label).tolist()) or "no tag"

    def _matrix(self, decisions: Decisions) -> Scores:
        failed = np.full(self.meaning.width, FAILED_SCORE)
        return np.array([failed if scores is None else scores for scores in decisions])

    def _rankings(self, decisions: Decisions, labels: Sequence[Tags]) -> dict[int, ScoreRanking]:
        """Ranks the inputs for each tag that some input has."""
        scores, truth = self._matrix(decisions), np.array(labels, bool)
        return {int(tag): ScoreRanking(scores[:, tag], truth[:, tag]) for tag in np.flatnonzero(truth.any(axis=0))}


def _mean_average_precision(by_tag: dict[int, ScoreRanking], times_drawn: NDArray[np.int64] | None) -> float:
    precisions = np.array([ranking.average_precision(times_drawn) for ranking in by_tag.values()])
    defined = precisions[~np.isnan(precisions)]
    return float(defined.mean()) if len(defined) else np.nan
