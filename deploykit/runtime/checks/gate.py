"""The accuracy gate: what will ship, in its own precision, against the untouched float model on the same files."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deploykit.common.bundle.measurements import Accuracy, Estimate, GateLimits, worst_of
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.host.textfiles import as_text
from deploykit.common.tasks.base import Decisions, Metrics, Task, title_of
from deploykit.common.tasks.comparisons import Agreement, Comparison, ExpectedLoss
from deploykit.common.tasks.evaluation import agreements, expected_loss
from deploykit.errors import DeploykitError, UsageError
from deploykit.runtime.checks.evaluation import ModelRun, decide_all, warn_of_doubtful_labels
from deploykit.runtime.checks.expected_loss import expected_kept
from deploykit.runtime.checks.intervals import estimate
from deploykit.runtime.checks.own_metric import OwnMetric
from deploykit.runtime.inference.cascade import Cascade
from deploykit.spelling import flag

log = logging.getLogger(__name__)

LOSS_FOR_EACH_DIFFERENCE = 0.25  # most answers that change are close calls, of which nearly as many are gained


@dataclass(frozen=True)
class Measured:
    accuracy: Accuracy
    data: Dataset
    """The inputs that there was time for."""
    engine: ModelRun
    reference: ModelRun
    baseline: ModelRun | None

    def subset(self, positions: Sequence[int]) -> "Measured":
        """Keeps the answers for some of the inputs. `accuracy` is still that of all."""
        ours = self.engine.subset(positions)
        theirs = ours if self.reference is self.engine else self.reference.subset(positions)
        baseline = self.baseline and self.baseline.subset(positions)
        return Measured(self.accuracy, self.data.subset(positions), ours, theirs, baseline)


def measure(
    tested: Cascade,
    reference: Cascade,
    data: Dataset,
    baseline: Cascade | None = None,
    metric: OwnMetric | None = None,
    seconds: float = math.inf,
) -> Measured:
    """Runs the data through each cascade, and judges the first against the others.

    For a float bundle, `reference` is `tested` again, which then runs once. The inputs that the reference has not
    reached after `seconds` are left out.
    """
    keep_answers = metric is not None
    theirs = decide_all(reference, data, keep_answers, seconds)
    if (reached := len(theirs.decisions)) < len(data):
        log.info("The gate had time for %d of %d inputs; raise gate.minutes for more.", reached, len(data))
        data = data.subset(range(reached))
    ours = theirs if reference is tested else decide_all(tested, data, keep_answers)
    if (labels := data.labels) is not None:
        warn_of_doubtful_labels("The float model", tested.task, theirs.decisions, labels)
    in_production = decide_all(baseline, data, keep_answers) if baseline else None
    return _judge(tested, data, ours, theirs, in_production, metric)


def measure_again(tested: Cascade, earlier: Measured, metric: OwnMetric | None = None) -> Measured:
    """Measures a changed engine against what the others made of the same data earlier."""
    ours = decide_all(tested, earlier.data, keep_answers=metric is not None)
    return _judge(tested, earlier.data, ours, earlier.reference, earlier.baseline, metric)


def of_reference(reference: Cascade, earlier: Measured, metric: OwnMetric | None = None) -> Measured:
    """Gives the float model's own accuracy, from an earlier measurement against it."""
    return _judge(reference, earlier.data, earlier.reference, earlier.reference, earlier.baseline, metric)


def gates_on(
    measured: Measured, positions: Sequence[int], limits: GateLimits, metric: OwnMetric | None
) -> list[Estimate]:
    """Judges a part of the inputs alone."""
    part, gates = measured.subset(positions), []
    data, ours, theirs = part.data, part.engine, part.reference
    if ours is not theirs:
        on_labels, by_scores = _on_labels(data, ours, theirs, metric), measured.accuracy.handed_on is None
        gates += against_float(ours.task, ours.decisions, theirs.decisions, on_labels, limits, by_scores)
    if part.baseline:
        gates += _against_baseline(limits, data, ours, part.baseline, metric)
    return gates


def _judge(
    tested: Cascade,
    data: Dataset,
    ours: ModelRun,
    reference: ModelRun,
    baseline: ModelRun | None,
    metric: OwnMetric | None,
) -> Measured:
    task, engine = tested.task, tested.engine
    agreed = agreements(task, ours.decisions, reference.decisions)
    if not agreed:
        raise DeploykitError(f"None of the {len(data)} inputs of {data.path} gave an answer.")

    on_labels = _on_labels(data, ours, reference, metric)
    if data.labels is not None and not on_labels:
        log.warning("These labels give the float model no metric to keep, so the gate judges likeness to it.")
    # A cheap variant is another network, so its scores say nothing of the answers that it loses.
    by_scores = len(tested.variants) == 1 and ours is not reference
    estimates = against_float(task, ours.decisions, reference.decisions, on_labels, tested.manifest.gate, by_scores)
    gates = [] if ours is reference else list(estimates)
    if baseline:
        gates += _against_baseline(tested.manifest.gate, data, ours, baseline, metric)

    float_metrics = _metrics(reference, data, metric)
    labels = data.labels
    accuracy = Accuracy(
        data=as_text(data.path.resolve().name),
        count=len(data),
        failed=len(data) - len(agreed),
        graph=engine.graph.name,
        runtime=engine.name,
        device=str(engine.device),
        precision=engine.precision,
        precision_label=engine.graph.kind.label,
        threshold=task.threshold,
        handed_on=ours.answered_by[engine.graph.variant] if len(tested.variants) > 1 else None,
        top1_agreement=sum(agreed) / len(agreed),
        gate=worst_of(gates or estimates),
        gates=tuple(gates),
        metrics=_metrics(ours, data, metric),
        float_metrics=float_metrics,
        baseline_metrics=_metrics(baseline, data, metric) if baseline else {},
        float_near_chance=labels is not None and task.is_near_chance(float_metrics, labels),
    )
    return Measured(accuracy, data, ours, reference, baseline)


def against_float(
    task: Task,
    ours: Decisions,
    theirs: Decisions,
    on_labels: Sequence[Comparison],
    limits: GateLimits,
    by_scores: bool = True,
) -> list[Estimate]:
    """Judges the comparisons on labels or, without any, agreement. The scores judge what those leave undecided."""
    comparisons = on_labels or task.compare_without_labels(ours, theirs)
    estimates = [estimate(each, limits, len(ours)) for each in comparisons]
    if any(each.verdict == "warn" and each.setting == "kept" for each in estimates):
        if by_scores:
            estimates.append(expected_kept(expected_loss(task, ours, theirs), estimates, limits.kept))
        elif not on_labels:
            losses = LOSS_FOR_EACH_DIFFERENCE * ~np.array(agreements(task, ours, theirs))
            estimates.append(expected_kept(ExpectedLoss.of(title_of(task.main_metric), losses), [], limits.kept))
    return estimates


def _against_baseline(
    limits: GateLimits, data: Dataset, ours: ModelRun, baseline: ModelRun, metric: OwnMetric | None
) -> list[Estimate]:
    """Judges the metrics alone. Another model need not give the same answers, nor vectors in the same space."""
    comparisons = [each for each in _on_labels(data, ours, baseline, metric) if not isinstance(each, Agreement)]
    if not comparisons:
        raise UsageError(
            f"The labels of {data.path} give the baseline no metric to compare; give a larger {flag('val')}."
        )
    return [estimate(each, limits, len(data)).model_copy(update={"against": "baseline"}) for each in comparisons]


def _on_labels(data: Dataset, ours: ModelRun, other: ModelRun, metric: OwnMetric | None) -> list[Comparison]:
    if (labels := data.labels) is None:
        return []
    comparisons = ours.task.compare_on_labels(ours.decisions, other.decisions, labels, other.task)
    if metric:
        comparisons.append(metric.compare(ours.task, ours.answers, other.answers, labels))
    return comparisons


def _metrics(model: ModelRun, data: Dataset, metric: OwnMetric | None) -> Metrics:
    if (labels := data.labels) is None:
        return {}
    metrics = model.task.metrics(model.decisions, labels)
    if metric:
        own = metric.compare(model.task, model.answers, model.answers, labels)
        metrics[metric.name] = float(own.ours(np.ones(own.inputs, np.int64)))
    return metrics
