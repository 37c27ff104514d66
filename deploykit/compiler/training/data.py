"""Chooses the inputs that calibration and training fit on, and those that judge them."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.folders import walk
from deploykit.common.datasets.generated import dead_leaves
from deploykit.common.datasets.labels import ClassIndex
from deploykit.common.datasets.overlap import is_recorded
from deploykit.common.datasets.splits import fold_of, of_class, stratified_subset
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import Plan
from deploykit.errors import UsageError

log = logging.getLogger(__name__)

DEFAULT_DATA = Path("calib/images")
_GENERATED_FOR_TRAINING = 256
_MOST_HELD_FROM_LEARNING = 1000
_ENOUGH_TO_CALIBRATE = 32


@dataclass(frozen=True)
class FittingData:
    fit: Dataset
    held_out: Dataset
    """What training chooses its best state on."""
    unfitted: Dataset
    """All that can give a verdict. It starts with `held_out`."""
    mixed: tuple[Dataset, ...] = ()
    generated: bool = False


def fitting_data(plan: Plan, model: PreparedModel, val: Dataset | None = None) -> FittingData | None:
    """Opens the data, if there is any, and holds out the plan's fold, else `val`, else a random part."""
    path, settings, task = plan.data, plan.recipe.train, model.task
    if path is None and any(DEFAULT_DATA.glob("[!.]*")) and any(walk(DEFAULT_DATA)):
        log.info("Using the images in %s.", DEFAULT_DATA)
        path = DEFAULT_DATA
    if path is None:
        return None
    # Where labels are not used they are not read, so that any folder of photos will do.
    by_label = settings.subset or settings.folds or settings.only_class or settings.sampler != "random"
    learns_from_labels = (settings.distill or 0) < 1
    ranks_checkpoints = val is None and settings.out
    open_data = model.open_labelled if by_label or learns_from_labels or ranks_checkpoints else model.open_unlabelled
    data = open_data(path, "train")
    if settings.subset:
        data = stratified_subset(data, settings.subset, plan.recipe.seed)
    data = data.subset(np.random.default_rng(plan.recipe.seed).permutation(len(data)).tolist())
    if settings.folds:
        fit, held_out = fold_of(data, settings.folds, settings.fold, settings.groups)
        unfitted = held_out
    elif val:
        fit, held_out, unfitted = data, val, val
    elif len(data) < 2:
        raise UsageError(f"{data.path} holds one input, and one more is needed to hold out; a few hundred work best.")
    else:
        fit, unfitted = _split(data, plan)
        held_out = unfitted.subset(range(min(len(unfitted), _count_for_training(len(data), plan))))
    if settings.only_class:
        names = task.classes
        if not names.labels:  # a model that gives embeddings has no classes, and the data names its identities
            names = Classes(labels=tuple(data.label_names))
        index = ClassIndex(names).of(settings.only_class, "train.only_class")
        fit, held_out, unfitted = (of_class(part, index) for part in (fit, held_out, unfitted))
    return FittingData(fit, held_out, unfitted, tuple(open_data(part.data, "train") for part in settings.mix))


def _split(data: Dataset, plan: Plan) -> tuple[Dataset, Dataset]:
    """Returns the inputs to fit on and the others. Those that the checkpoint was trained on are fitted on first."""
    count = len(data)
    held = _count_for_training(count, plan)
    if plan.use == "learn and gate":
        held = max(held, min(_MOST_HELD_FROM_LEARNING, count // (2 if plan.recipe.accelerate else 3)))
    elif plan.use == "calibrate and gate":
        held = count - min(plan.recipe.calibration.images, max(count // 2, min(_ENOUGH_TO_CALIBRATE, count - held)))
    if plan.use != "fit":
        is_known = is_recorded(data, plan.trained_on)
        data = data.subset([*np.flatnonzero(~is_known).tolist(), *np.flatnonzero(is_known).tolist()])
        held = min(held, int((~is_known).sum())) or held
    return data.subset(range(held, count)), data.subset(range(held))


def _count_for_training(count: int, plan: Plan) -> int:
    return max(1, min(plan.recipe.calibration.held_out, count // 5))


def generated_data(plan: Plan, model: PreparedModel) -> FittingData:
    """Stands in for the user's data with images or clips that are drawn as they are read."""
    recipe, spec, sampling = plan.recipe, model.spec, model.sampling
    held = recipe.calibration.held_out
    count = held + max(recipe.calibration.generated_images, _GENERATED_FOR_TRAINING)
    height, width = model.preprocessing.resize  # so that the front end only crops them
    frames = spec.frames and sampling.segments * (sampling.reach + 1)
    store = _Generated(spec.model_copy(update={"height": height, "width": width, "frames": frames}), recipe.seed)
    data = Dataset(Path("generated images"), store, range(count), None)
    held_out = data.subset(range(held))
    return FittingData(data.subset(range(held, count)), held_out, held_out, generated=True)


@dataclass(frozen=True)
class _Generated:
    spec: InputSpec
    seed: int

    def __getitem__(self, row: int) -> Pixels:
        return dead_leaves(self.spec, seed=(self.seed + 1) * 10**9 + row)  # low seeds are the probes'
