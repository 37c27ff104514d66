"""The accuracy gate: what will ship, in its own precision, against the untouched float model on the same files."""

from collections.abc import Sequence
from dataclasses import dataclass

from deploykit.bundle.measurements import Accuracy
from deploykit.checks.evaluation import decide_all, warn_of_doubtful_labels
from deploykit.checks.intervals import agreement_gate, kept_gate
from deploykit.datasets.dataset import Dataset
from deploykit.errors import DeploykitError
from deploykit.inference.cascade import Cascade
from deploykit.tasks.base import Decision, Label, Task
from deploykit.tasks.evaluation import agreements, evaluate


@dataclass(frozen=True)
class Measured:
    accuracy: Accuracy
    decisions: Sequence[Decision | None]
    reference_decisions: Sequence[Decision | None]


def measure(tested: Cascade, reference: Cascade, data: Dataset) -> Measured:
    """For a float bundle, pass the same cascade twice. It then runs once."""
    decisions = decide_all(tested, data)
    reference_decisions = decisions if reference is tested else decide_all(reference, data)
    if (labels := data.labels) is not None:
        warn_of_doubtful_labels("The float model", tested.task, reference_decisions, labels)
    return _compare(tested, data, decisions, reference_decisions)


def measure_again(tested: Cascade, earlier: Measured, data: Dataset) -> Measured:
    """Measures a changed engine against what the reference decided earlier, on the same data."""
    return _compare(tested, data, decide_all(tested, data), earlier.reference_decisions)


def _compare(
    tested: Cascade, data: Dataset, ours: Sequence[Decision | None], theirs: Sequence[Decision | None]
) -> Measured:
    task, engine, limits = tested.task, tested.engine, tested.manifest.gate
    agreed = agreements(task, ours, theirs)
    if not agreed:
        raise DeploykitError(f"None of the {len(data)} inputs of {data.path} gave an answer.")

    gate = agreement_gate(agreed, limits)
    metrics, float_metrics = {}, {}
    if (labels := data.labels) is not None:
        metrics = evaluate(task, ours, labels).metrics
        float_metrics = evaluate(task, theirs, labels).metrics
        if float_metrics[task.main_metric]:  # no fraction of nothing can be kept
            gate = kept_gate(_right(task, ours, labels), _right(task, theirs, labels), limits)

    accuracy = Accuracy(
        count=len(data),
        failed=len(data) - len(agreed),
        graph=engine.graph.name,
        runtime=engine.name,
        device=str(engine.device),
        precision=engine.precision,
        top1_agreement=sum(agreed) / len(agreed),
        gate=gate,
        metrics=metrics,
        float_metrics=float_metrics,
        top1=metrics.get("top1"),
        top5=metrics.get("top5"),
        float_top1=float_metrics.get("top1"),
        float_top5=float_metrics.get("top5"),
        float_near_chance=bool(float_metrics) and task.is_near_chance(float_metrics),
    )
    return Measured(accuracy, ours, theirs)


def _right(task: Task, decisions: Sequence[Decision | None], labels: Sequence[Label]) -> list[bool]:
    pairs = zip(decisions, labels, strict=True)
    return [decision is not None and task.is_right(decision, label) for decision, label in pairs]
