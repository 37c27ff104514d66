"""Yes or no. The network returns one logit or two, and class 1 is the positive."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.outputs import Outputs
from deploykit.common.tasks.base import Decisions, Metrics, Scorecard, Shown, Task, positions_by_label
from deploykit.common.tasks.comparisons import Agreement, Comparison, ExpectedLoss, RightAnswers, Tally, WholeSetMetric
from deploykit.common.tasks.score_shift import log_odds, score_shifts
from deploykit.common.tasks.scores import NEAR_CHANCE, Scores
from deploykit.common.tasks.thresholds import FAILED_SCORE, ScoreRanking, YesOrNoTask, point_at
from deploykit.results import Prediction
from deploykit.spelling import flag


class Binary(YesOrNoTask):
    """An answer holds the scores of both classes. A decision is the positive's score."""

    name = "binary"
    main_metric = "auc"
    tallies = (Tally("recall", only=1), Tally("specificity", only=0))

    def scores(self, outputs: Outputs) -> Scores:
        scores = super().scores({name: values.astype(np.float64) for name, values in outputs.items()})
        if self.meaning.width == 1:
            return np.concatenate([1 - scores, scores], axis=1)
        return scores

    def is_present(self, answer: Scores) -> NDArray[np.bool_]:
        return np.array([answer[1] < self.threshold, answer[1] >= self.threshold])

    def confidence(self, answer: Scores) -> float:
        return abs(float(answer[1]) - self.threshold)

    def show(self, answers: Sequence[Scores], topk: int) -> list[Shown]:
        """Puts the decided class first, even where the threshold makes it the one with the lower score."""
        shown = []
        for scores in np.array(answers).tolist():
            order = (1, 0) if scores[1] >= self.threshold else (0, 1)
            predictions = (Prediction(index, self.classes.labels[index], scores[index]) for index in order[:topk])
            shown.append(Shown(tuple(predictions)))
        return shown

    def decide(self, answers: Sequence[Scores]) -> list[float]:
        return [float(answer[1]) for answer in answers]

    def for_users_metric(self, answers: Sequence[Scores]) -> NDArray[np.float32]:
        return self.as_array(answers)[:, 1]

    def agree(self, first: float, second: float) -> bool:
        return self.class_of(first) == self.class_of(second)

    def scores_and_truth(self, decisions: Decisions, labels: Sequence[int]) -> tuple[Scores, NDArray[np.bool_]]:
        scores = np.array([FAILED_SCORE if decision is None else decision for decision in decisions])
        return scores, np.array(labels) == 1

    def metrics(self, decisions: Decisions, labels: Sequence[int]) -> Metrics:
        scores, truth = self.scores_and_truth(decisions, labels)
        point, auc = point_at(self.threshold, scores, truth), ScoreRanking(scores, truth).auc()
        at_threshold = {"precision": point.precision, "recall": point.recall, "f1": point.f1}
        return at_threshold if np.isnan(auc) else {"auc": auc} | at_threshold

    def by_class(self, decisions: Decisions, labels: Sequence[int]) -> dict[int, Scorecard]:
        evaluations = {}
        for label, positions in positions_by_label(labels).items():
            recall = sum(self.class_of(decisions[position]) == label for position in positions) / len(positions)
            evaluations[label] = Scorecard.of(decisions, positions, {"recall": recall})
        return evaluations

    def compare_on_labels(
        self, ours: Decisions, theirs: Decisions, labels: Sequence[int], their_task: Task
    ) -> list[Comparison]:
        """Compares AUC, and also recall and specificity, which show the shift of all scores that AUC misses."""
        assert isinstance(their_task, Binary)
        groups = positions_by_label(labels)
        if len(groups) < 2:
            return []
        our_ranking, their_ranking = (ScoreRanking(*self.scores_and_truth(each, labels)) for each in (ours, theirs))
        rarest = min(map(len, groups.values()))
        comparisons: list[Comparison] = [WholeSetMetric("AUC", our_ranking.auc, their_ranking.auc, len(labels), rarest)]
        for label, metric in ((1, "recall"), (0, "specificity")):
            our_right = [self.class_of(ours[position]) == label for position in groups[label]]
            their_right = [their_task.class_of(theirs[position]) == label for position in groups[label]]
            if any(their_right):
                comparisons.append(RightAnswers(metric, our_right, their_right))
        return comparisons

    def compare_without_labels(self, ours: Decisions, theirs: Decisions) -> list[Agreement]:
        """Measures agreement on each class alone, so that the rare one cannot hide behind the other."""
        pairs = [(self.class_of(own), self.class_of(other)) for own, other in zip(ours, theirs, strict=True)]
        comparisons = []
        for label, measure in ((1, "agreement on positives"), (0, "agreement on negatives")):
            if agreed := [own == label for own, other in pairs if other == label]:
                comparisons.append(Agreement(measure, agreed))
        return comparisons

    def is_near_chance(self, metrics: Metrics, labels: Sequence[int]) -> bool:
        return metrics.get("auc", 1) < 0.5 + NEAR_CHANCE / 2

    def doubt_about_labels(self, decisions: Decisions, labels: Sequence[int]) -> str | None:
        auc = self.metrics(decisions, labels).get("auc", 1)
        if auc < 0.5 - NEAR_CHANCE / 2:
            return (
                f"has an AUC of {auc:.1%}, so its high scores mean the class that was taken as the negative. Export it "
                f"with {flag('labels')} and a file that names both classes as the data does, with that of the high "
                "scores last."
            )
        return super().doubt_about_labels(decisions, labels)

    def expected_loss(self, ours: Sequence[float], theirs: Sequence[float]) -> ExpectedLoss:
        """Compares each score's lead over the threshold. The class that loses more counts, however rare it is."""
        leads = (log_odds(np.array(own)) - log_odds(np.array(self.threshold)) for own in (ours, theirs))
        shifts = score_shifts(*(np.stack([np.zeros_like(lead), lead], axis=1) for lead in leads))
        is_positive = np.array(theirs) >= self.threshold
        losses = [ExpectedLoss.of("recall", shifts, is_positive), ExpectedLoss.of("specificity", shifts, ~is_positive)]
        return max(losses, key=lambda loss: loss.value)

    def describe(self, decision: float, reference: float) -> str:
        return f"{self.classes.labels[int(decision >= self.threshold)]} ({decision:.3f})"

    def class_of(self, decision: float | None) -> int | None:
        return None if decision is None else int(decision >= self.threshold)
