"""Chooses the inputs that calibration and training fit on, and those that judge them."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploykit.core.classes import Classes
from deploykit.core.inputs import InputSpec, Pixels
from deploykit.core.preprocessing import Preprocessing
from deploykit.core.sampling import Sampling
from deploykit.datasets.dataset import Dataset
from deploykit.datasets.folders import walk
from deploykit.datasets.generated import dead_leaves
from deploykit.datasets.labels import ClassIndex
from deploykit.datasets.splits import fold_of, of_class, stratified_subset
from deploykit.errors import UsageError
from deploykit.preparing.model import PreparedModel
from deploykit.preparing.plan import DataPlan

log = logging.getLogger(__name__)

DEFAULT_DATA = Path("calib/images")
_GENERATED_FOR_TRAINING = 256
_MOST_HELD_FOR_A_SEARCH = 1000


@dataclass(frozen=True)
class FittingData:
    fit: Dataset
    held_out: Dataset
    mixed: tuple[Dataset, ...] = ()
    generated: bool = False


def fitting_data(plan: DataPlan, model: PreparedModel, val: Dataset | None = None) -> FittingData | None:
    """The inputs held out are the plan's fold, else `val`, else a random part. None if there is no data."""
    path, settings, task = plan.source, plan.selection, model.task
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
    data = open_data(path)
    if settings.subset:
        data = stratified_subset(data, settings.subset, plan.seed)
    data = data.subset(np.random.default_rng(plan.seed).permutation(len(data)).tolist())
    if settings.folds:
        fit, held_out = fold_of(data, settings.folds, settings.fold, settings.groups)
    elif val:
        fit, held_out = data, val
    elif len(data) < 2:
        raise UsageError(f"{data.path} holds one input, and one more is needed to hold out; a few hundred work best.")
    else:
        held = max(1, min(plan.calibration.held_out, len(data) // 5))
        if plan.gates_a_search:
            held = max(held, min(_MOST_HELD_FOR_A_SEARCH, len(data) // 3))
        fit, held_out = data.subset(range(held, len(data))), data.subset(range(held))
    if settings.only_class:
        names = task.classes
        if not names.labels:  # a model that gives embeddings has no classes, and the data names its identities
            names = Classes(labels=tuple(data.label_names))
        index = ClassIndex(names).of(settings.only_class, "train.only_class")
        fit, held_out = of_class(fit, index), of_class(held_out, index)
    return FittingData(fit, held_out, tuple(open_data(part.data) for part in settings.mix))


def generated_data(plan: DataPlan, spec: InputSpec, preprocessing: Preprocessing, sampling: Sampling) -> FittingData:
    """Stands in for the user's data with images or clips that are drawn as they are read."""
    held = plan.calibration.held_out
    count = held + max(plan.calibration.generated_images, _GENERATED_FOR_TRAINING)
    height, width = preprocessing.resize  # so that the front end only crops them
    frames = spec.frames and sampling.segments * (sampling.reach + 1)
    store = _Generated(spec.model_copy(update={"height": height, "width": width, "frames": frames}), plan.seed)
    data = Dataset(Path("generated images"), store, range(count), None)
    return FittingData(data.subset(range(held, count)), data.subset(range(held)), generated=True)


@dataclass(frozen=True)
class _Generated:
    spec: InputSpec
    seed: int

    def __getitem__(self, row: int) -> Pixels:
        return dead_leaves(self.spec, seed=(self.seed + 1) * 10**9 + row)  # low seeds are the probes'
