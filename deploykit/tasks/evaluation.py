"""The one evaluator, and the one notion of agreement. Training, the stage checks, the gate and repair all use them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deploykit.core.outputs import Outputs, finite_rows, rows_of
from deploykit.tasks.base import Decision, Label, Metrics, Task


@dataclass(frozen=True)
class Evaluation:
    count: int
    failed: int
    """How many of the inputs gave no answer. They count as wrong."""
    metrics: Metrics

    def to_dict(self) -> dict[str, Any]:
        """What `eval --json` prints. Each metric also stands at the top level."""
        return {"count": self.count, "failed": self.failed, **self.metrics, "metrics": self.metrics}


def evaluate(task: Task, decisions: Sequence[Decision | None], labels: Sequence[Label]) -> Evaluation:
    failed = sum(decision is None for decision in decisions)
    return Evaluation(len(decisions), failed, task.metrics(decisions, labels))


def evaluate_each_class(
    task: Task, decisions: Sequence[Decision | None], labels: Sequence[int]
) -> dict[int, Evaluation]:
    """An evaluation for each class that has inputs, the worst first."""
    grouped: dict[int, list[Decision | None]] = {}
    for decision, label in zip(decisions, labels, strict=True):
        grouped.setdefault(label, []).append(decision)
    evaluations = {label: evaluate(task, own, [label] * len(own)) for label, own in grouped.items()}
    worst_first = sorted(evaluations, key=lambda label: (evaluations[label].metrics[task.main_metric], label))
    return {label: evaluations[label] for label in worst_first}


def decide_each(task: Task, outputs: Outputs, rows_per_input: Sequence[int] | None = None) -> list[Decision | None]:
    """The decision for each input of a batch, or None where its outputs are not finite.

    Args:
        task: what the outputs mean.
        outputs: the outputs of the whole batch.
        rows_per_input: how many rows each input fills, in order. By default, one each.
    """
    is_finite = finite_rows(outputs)
    decisions: list[Decision | None] = []
    start = 0
    for count in rows_per_input or [1] * len(is_finite):
        stop = start + count
        if is_finite[start:stop].all():
            decisions += task.decide([task.merge(task.answers(rows_of(outputs, start, stop)))])
        else:
            decisions.append(None)
        start = stop
    return decisions


def agreements(task: Task, decisions: Sequence[Decision | None], reference: Sequence[Decision | None]) -> list[bool]:
    """For each input that the reference answers, whether the other model agrees. Giving no answer is disagreeing."""
    pairs = zip(decisions, reference, strict=True)
    return [ours is not None and task.agree(ours, theirs) for ours, theirs in pairs if theirs is not None]


def agreement(task: Task, outputs: Outputs, reference: Outputs) -> float:
    """The fraction of a batch's rows on which two models agree."""
    agreed = agreements(task, decide_each(task, outputs), decide_each(task, reference))
    return sum(agreed) / max(1, len(agreed))
