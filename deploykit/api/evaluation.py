"""`deploykit.evaluate`."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from deploykit.api.data import open_for_bundle
from deploykit.common.bundle.reader import Bundle
from deploykit.common.bundle.writer import update_manifest
from deploykit.common.datasets.python_data import Data
from deploykit.common.tasks.base import Decisions, Label, Task
from deploykit.common.tasks.evaluation import evaluate as evaluate_decisions
from deploykit.common.tasks.registry import with_threshold
from deploykit.common.tasks.thresholds import ThresholdTask
from deploykit.errors import BundleError, UsageError
from deploykit.runtime.checks.evaluation import class_names, decide_all, warn_of_doubtful_labels
from deploykit.runtime.inference.cascade import Cascade
from deploykit.spelling import flag

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassEvaluation:
    """The metrics of the inputs of one class."""

    index: int
    """The class's position in `labels`."""
    label: str
    """The class's name."""
    count: int
    """How many inputs have this label."""
    failed: int
    """How many of those gave no answer."""
    metrics: Mapping[str, float]
    """The task's metrics. The first one ranks the classes."""


@dataclass(frozen=True)
class Confusion:
    """How many inputs of one class were taken for another."""

    index: int
    """The true class."""
    label: str
    """Its name."""
    predicted_index: int
    """The class that the model gave."""
    predicted_label: str
    """Its name."""
    count: int
    """How often that happened."""


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured. A part that was not asked for, or that the task does not have, is None."""

    task: str
    """Such as `classification` or `detection`."""
    count: int
    """How many inputs were measured, including those that failed."""
    failed: int
    """How many gave no answer. They count as wrong."""
    metrics: Mapping[str, float]
    """The task's metrics, such as `top1` or `auc`, from 0 to 1. A regressor's `mae` and `rmse` have its units."""
    threshold: float | None = None
    """The one that was measured at: the bundle's, or the given or picked one."""
    thresholds: tuple[Mapping[str, float], ...] | None = None
    """The `precision`, `recall` and `f1` at several values of `threshold`."""
    classes: tuple[ClassEvaluation, ...] | None = None
    """With `by_class`, each class that has inputs, the worst first."""
    confusions: tuple[Confusion, ...] | None = None
    """With `confusions`, the commonest first."""
    variants: Mapping[str, int] | None = None
    """For a cascade, how many inputs each variant answered."""

    def to_dict(self) -> dict[str, Any]:
        """Returns what `eval --json` prints."""
        report: dict[str, Any] = {name: value for name, value in asdict(self).items() if value is not None}
        report |= self.metrics  # each also stands beside the `metrics` that holds it
        for name in ("thresholds", "confusions"):
            if name in report:
                report[name] = list(report[name])
        if "classes" in report:
            report["classes"] = [each | each["metrics"] for each in report["classes"]]
        return report


def evaluate(
    bundle: str | os.PathLike[str],
    data: Data,
    *,
    runtime: str = "auto",
    frontend: str = "auto",
    device: str = "auto",
    precision: str = "auto",
    by_class: bool = False,
    confusions: int = 0,
    threshold: float | None = None,
    keyframes: bool = False,
    min_recall: float | None = None,
    min_precision: float | None = None,
    save: bool = False,
    reduce_labels: bool | None = None,
) -> Evaluation:
    """Measures a bundle's compiled engine on labelled data, with the metrics of its task.

    Args:
        data: Labelled inputs, in any form that `export` takes.
        bundle, runtime, frontend, device, precision, threshold, keyframes: As for `Predictor`.
        by_class: Also measure each class.
        confusions: Also list this many of the commonest confusions.
        min_recall: Pick the most precise threshold that has this recall.
        min_precision: Pick the threshold of most recall that has this precision.
        save: Store the picked or given threshold in the bundle.
        reduce_labels: As for `export`. Default: the bundle's setting.

    Example:
        >>> evaluate("bundle", "val/").metrics["top1"]
    """
    picks = min_recall is not None or min_precision is not None
    if picks and threshold is not None:
        raise UsageError(
            f"Give either {flag('threshold')}, or {flag('min_recall')} and {flag('min_precision')} to pick one."
        )
    if save and not picks and threshold is None:
        raise UsageError(
            f"{flag('save', True)} stores a threshold; "
            f"give {flag('threshold')}, {flag('min_recall')} or {flag('min_precision')}."
        )
    for name, wanted in (("min_recall", min_recall), ("min_precision", min_precision)):
        if wanted is not None and not 0 <= wanted <= 1:
            raise UsageError(f"{flag(name)} must be from 0 to 1, not {wanted}.")
    if confusions < 0:
        raise UsageError(f"{flag('confusions')} must be at least 0, not {confusions}.")
    opened = Bundle.open(bundle).with_threshold(threshold)
    task = opened.manifest.make_task()
    if picks:
        with_threshold(task)  # refuses a task that has no threshold, before the data is read
    if confusions and task.label_kind != "class":
        raise UsageError(
            f"{flag('confusions')} needs one class for each input, and the task is {task.name}; "
            f"use {flag('by_class', True)}."
        )
    manifest = opened.manifest
    if reduce_labels is not None:
        if task.label_kind != "mask":
            raise UsageError(f"{flag('reduce_labels')} is for masks, and the task is {task.name}; leave it out.")
        classes = manifest.classes.model_copy(update={"reduce_labels": reduce_labels})
        manifest = manifest.model_copy(update={"classes": classes})
    dataset = open_for_bundle(data, manifest)
    labels = dataset.labels
    if labels is None:
        advice = "pair each input with its label"
        if isinstance(data, str | os.PathLike):
            advice = dataset.kind.advice
        raise UsageError(f"{dataset.path} has no labels; {advice}.")

    cascade = Cascade.open(opened.with_keyframes(keyframes), runtime, frontend, device, precision)
    log.info("%s, from %s", cascade, opened.folder)
    run = decide_all(cascade, dataset)
    warn_of_doubtful_labels("The model", task, run.decisions, labels)
    if picks:
        picked = with_threshold(task).pick_threshold(run.decisions, labels, min_recall, min_precision)
        opened = opened.with_threshold(picked.threshold)
        task = opened.manifest.make_task()
        if len(cascade.variants) > 1:  # the threshold also decides which variant answers
            run = decide_all(cascade.with_threshold(picked.threshold), dataset)
    decisions, answered_by = run.decisions, run.answered_by
    if save:
        _store_threshold(opened)

    names = class_names(task, dataset)
    variants = {variant.name: answered_by[variant.name] for variant in cascade.manifest.variants}
    points = task.threshold_table(decisions, labels) if isinstance(task, ThresholdTask) else ()
    return Evaluation(
        task.name,
        *evaluate_decisions(task, decisions, labels),
        threshold=task.threshold,
        thresholds=tuple(point._asdict() for point in points) or None,
        classes=_each_class(task, decisions, labels, names) if by_class else None,
        confusions=_commonest_confusions(task, decisions, labels, names, confusions) if confusions else None,
        variants=variants if len(cascade.variants) > 1 else None,
    )


def _store_threshold(bundle: Bundle) -> None:
    if not update_manifest(bundle):
        threshold = bundle.manifest.meaning.threshold
        raise BundleError(
            f"{bundle.folder} was changed while it was measured, so the threshold {threshold:g}, which "
            "is for the earlier version, was not stored; run the evaluation again."
        )
    log.info(
        "Stored the threshold. The bundle's stored accuracy and its report still hold for the old one; to gate "
        "the engine at the new one, run `deploykit verify DATA --save` on other labelled data."
    )


def _each_class(
    task: Task, decisions: Decisions, labels: Sequence[Label], names: Sequence[str]
) -> tuple[ClassEvaluation, ...]:
    classes = [ClassEvaluation(index, names[index], *own) for index, own in task.by_class(decisions, labels).items()]
    return tuple(sorted(classes, key=lambda each: (next(iter(each.metrics.values())), each.index)))


def _commonest_confusions(
    task: Task, decisions: Decisions, labels: Sequence[Label], names: Sequence[str], limit: int
) -> tuple[Confusion, ...]:
    pairs = zip(labels, map(task.class_of, decisions), strict=True)
    counts = Counter((true, predicted) for true, predicted in pairs if predicted is not None and predicted != true)
    return tuple(
        Confusion(true, names[true], predicted, names[predicted], count)
        for (true, predicted), count in counts.most_common(limit)
    )
