"""Divides an export's data into what is fitted on and what gives the verdict."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.overlap import is_recorded, shared_inputs
from deploykit.compiler.accelerate.rewrites import Candidate
from deploykit.compiler.accelerate.students import load_student
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.training.data import FittingData, fitting_data, generated_data
from deploykit.errors import GateError, UsageError
from deploykit.runtime.checks.baseline import open_baseline
from deploykit.runtime.checks.own_metric import OwnMetric
from deploykit.runtime.inference.cascade import Cascade
from deploykit.spelling import flag

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportInputs:
    verdict: Dataset | None
    """What the accuracy gate measures on. Generated images show nothing about accuracy, so they never are."""
    fitting: FittingData | None = None
    """What calibration and PACT use. None unless the export is int8."""
    for_repair: Dataset | None = None
    """The inputs of `fitting` that do not give the verdict."""
    spare: Dataset | None = None
    """All the real inputs that do not give the verdict. For `--accelerate`, with their labels if they have any."""
    searched: tuple[Dataset, ...] = ()
    """What a cheap variant has learned from or was chosen on."""
    student: Candidate | None = None
    baseline: Cascade | None = None
    metric: OwnMetric | None = None


def open_inputs(plan: Plan, model: PreparedModel) -> ExportInputs:
    """Opens the data, the baseline and the metric, and refuses what could give no verdict."""
    recipe, inputs, metric = plan.recipe, _divided(plan, model), plan.given.metric
    if recipe.accelerate and inputs.spare:
        inputs = replace(inputs, spare=_with_labels_if_any(inputs.spare, plan, model))
    inputs = replace(inputs, student=load_student(recipe, model))
    if recipe.baseline:
        inputs = replace(inputs, baseline=open_baseline(recipe.baseline, model.task, inputs.verdict, recipe.device))
    if metric is not None:
        if not callable(metric):
            raise UsageError(f"metric must be a function of the labels and the scores, not a {type(metric).__name__}.")
        if inputs.verdict is None or inputs.verdict.all_labels is None:
            raise UsageError("metric needs labelled data; give some as val.")
        inputs = replace(inputs, metric=OwnMetric(metric))
    if recipe.strict and inputs.verdict is None:
        raise GateError(
            f"With {flag('strict', True)}, accuracy must be shown, and there is no data to measure it on; "
            f"give {flag('val')}."
        )
    return inputs


def _divided(plan: Plan, model: PreparedModel) -> ExportInputs:
    val = model.open_labelled(plan.val) if plan.val else None
    if not plan.recipe.is_int8:
        return ExportInputs(val)
    fitting = fitting_data(plan, model)
    if fitting is None:
        generated = generated_data(plan, model)
        return ExportInputs(val, generated, generated.fit)
    if val is None:
        verdict = _with_labels_if_any(fitting.unfitted, plan, model)
        if not _was_trained_on(verdict, plan):
            return ExportInputs(verdict, fitting, fitting.fit, fitting.fit)
        val = _val_of_training(plan, model)
        if val is None:
            log.warning(f"Accuracy is measured on training data, so it may look better than it is; give {flag('val')}.")
            return ExportInputs(verdict, fitting, fitting.fit, fitting.fit)

    everything = replace(fitting.fit, rows=[*fitting.fit.rows, *fitting.unfitted.rows])
    in_fitting, in_val = shared_inputs(everything, val)
    in_val.update(np.flatnonzero(is_recorded(val, plan.trained_on)).tolist())
    if in_val:
        message = (
            f"%d of the %d inputs of {flag('val')} are also in {flag('data')}, so accuracy may look better than it is."
        )
        log.warning(message, len(in_val), len(val))
    others = fitting.fit.subset(position for position in range(len(fitting.fit)) if position not in in_fitting)
    unseen = everything.subset(position for position in range(len(everything)) if position not in in_fitting)
    return ExportInputs(val, fitting, others or None, unseen or None)


def fitted_parts(plan: Plan, model: PreparedModel, inputs: ExportInputs) -> list[Dataset]:
    """Lists what training, calibration, repair and the search may have read, which is therefore no evidence."""
    return [*inputs.searched, *_quantized_on(plan, model, inputs)]


def _quantized_on(plan: Plan, model: PreparedModel, inputs: ExportInputs) -> list[Dataset]:
    fitting = inputs.fitting
    if fitting is None or fitting.generated:
        return []
    if not plan.trained_on and _was_trained_on(fitting.unfitted, plan):
        return [fitting.fit, fitting.unfitted]
    if plan.recipe.quant == "pact":
        return [fitting.fit, fitting.held_out, *fitting.mixed]
    first, last = plan.recipe.calibration.images, plan.gate.repair_inputs + model.batch_size
    for_repair = inputs.for_repair or fitting.fit
    return [replace(fitting.fit, rows=fitting.fit.rows[:first]), replace(for_repair, rows=for_repair.rows[-last:])]


def _was_trained_on(data: Dataset, plan: Plan) -> bool:
    if plan.given.trained:  # the user's own loop held nothing out
        return True
    if plan.trained is None:
        return False
    if plan.trained_on:
        return bool(is_recorded(data, plan.trained_on).all())
    theirs = plan.trained.header.recipe.data  # before format 3, a checkpoint names only its folder
    return theirs is not None and theirs.resolve() == data.path.resolve()


def _val_of_training(plan: Plan, model: PreparedModel) -> Dataset | None:
    """Opens what the checkpoint's run was validated on, if that is still there."""
    path = plan.trained.header.recipe.val if plan.trained else None
    if path is None or not path.exists():
        return None
    log.info(
        f"The model was trained on all of {flag('data')}, so accuracy is measured on the val of that run, %s.", path
    )
    return model.open_labelled(path)


def _with_labels_if_any(data: Dataset, plan: Plan, model: PreparedModel) -> Dataset:
    """Returns those of the inputs that have labels, or all of them without labels if most have none."""
    if data.all_labels is not None:
        return data
    try:
        labelled = model.open_labelled(plan.data or data.path, "train")
    except UsageError as error:  # --data need not be sorted into this model's classes
        log.warning(f"The labels of {flag('data')} are not used. %s", error)
        return data
    if labelled.all_labels is None:
        return data
    if not isinstance(data.store, list):
        return replace(labelled, rows=data.rows)
    rows = dict(zip(labelled, labelled.rows, strict=True))  # by file, since one without a label may be left out
    with_labels = replace(labelled, rows=[rows[file] for file in data if file in rows])
    if 2 * len(with_labels) < len(data):
        log.warning(f"The labels of {flag('data')} are not used, since most of its inputs have none.")
        return data
    return with_labels
