"""Decides whether bare values are logits, and of which kind, since a softmax or a sigmoid would take anything."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor, nn

from deploykit.common.config.sections import ModelSettings
from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import Meaning
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.datasets.dataset import Dataset, tag_names
from deploykit.common.datasets.folders import class_folders
from deploykit.common.datasets.named import is_named
from deploykit.common.datasets.python_data import DataSource, open_source
from deploykit.compiler.meaning.classes import given_classes
from deploykit.compiler.meaning.task import is_straight_from_a_layer, last_step_of
from deploykit.compiler.objectives.base import Objective
from deploykit.compiler.objectives.heads import head_name
from deploykit.compiler.objectives.registry import make_objective
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.compiler.sources.quiet import silenced
from deploykit.errors import UsageError, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_LARGEST_IMBALANCE = 0.3  # the mean of a row of logits, as a fraction of their size
_LARGEST_LOGIT = 15  # on a test image, which belongs to no class
_FEW_VALUES = 4
_OF_CLASSES = ("classification", "segmentation")
_TAG = re.compile(r"\w(?:[^,;|]*\w)?")  # without the brackets and quotes of a list
_STRAY_SHARE = 0.05  # of the inputs of a list of classes may be listed twice by mistake
_DATA_LOGGER = "deploykit.common.datasets"  # a reading that is only tried gives no notices


def confirm_task(
    objective: Objective, returned: object, plan: Plan, model: LoadedModel, spec: InputSpec, steps: Preprocessing
) -> Objective:
    """Weighs the evidence on a task that was guessed from the shape of the outputs alone.

    Returns the guess, or a multi-label objective if the data has tags. Raises UsageError if nothing shows that the
    values are logits. `returned` must come from inputs that require gradients.
    """
    wanted, meaning = plan.recipe, objective.meaning
    is_stated = wanted.task != "auto" or wanted.score is not None or model.own_labels
    is_unscored = meaning.score == "none" and not meaning.final_activation
    if wanted.task == "auto" and is_unscored and meaning.task in _OF_CLASSES:
        log.warning("With `score: none` the values still stand for classes. %s", _for_measurements())
    if is_stated or meaning.task == "detection" or meaning.final_activation or meaning.score == "none":
        return objective
    (values,) = objective.named(objective.outputs_of(returned)).values()
    if last_step_of(values) == "log_softmax":
        return objective

    is_said = _is_said_to_classify(wanted, model, objective)
    if is_said and (meaning.locates or meaning.width == 1):  # it cannot have tags
        return objective

    kinds = set()
    for source in (plan.val, plan.data):
        if source is not None:
            classes = _known_classes(source, wanted, model, meaning.class_count)
            kinds.add(_kind_of_labels(source, classes, meaning, spec, steps))
    if "tags" in kinds and meaning.task != "multilabel":
        log.warning("The task is multilabel, since inputs have several tags; %s chooses another.", flag("task"))
        return make_objective(replace(meaning, task="multilabel", score="sigmoid"), objective.head)
    if is_said or kinds - {None, "numbers"}:
        return objective
    if "numbers" in kinds or not _look_like_logits(values, model):
        raise UsageError(_question(values.detach(), meaning))
    level = logging.WARNING if meaning.width <= _FEW_VALUES else logging.INFO
    log.log(level, "Only their look suggests that the values are logits. %s", _for_measurements())
    return objective


def _for_measurements() -> str:
    return f"If they are measurements, such as angles or a depth map, give {flag('task', 'regression')}."


def _is_said_to_classify(wanted: ModelSettings, model: LoadedModel, objective: Objective) -> bool:
    counts = (objective.meaning.width, objective.meaning.class_count)
    has_own_names = model.classes is not None and len(model.classes.labels) in counts
    has_settings = wanted.labels is not None or wanted.threshold is not None
    return has_settings or has_own_names or "logit" in head_name(objective.head)


def _look_like_logits(values: Tensor, model: LoadedModel) -> bool:
    """Tells whether the values mean nothing yet, or balance around 0 as training with a softmax leaves them.

    Many classes also drift below 0 together, where measurements rarely lie. A few values get no such allowance.
    """
    is_small = bool(values.abs().max() <= _LARGEST_LOGIT)
    is_untrained = _has_untrained_head(model.module) and (is_small or is_straight_from_a_layer(values))
    if is_untrained or model.origin.random_weights:
        return True
    is_few = values[0].numel() <= _FEW_VALUES
    if values.shape[1] == 1 or last_step_of(values) != "layer" or (is_few and not is_small):
        return False
    shared = values.mean(dim=1) if is_few else values.mean(dim=1).clamp(min=0)
    return bool(shared.square().mean() <= _LARGEST_IMBALANCE**2 * values.square().mean())


def _has_untrained_head(module: nn.Module) -> bool:
    """Tells whether the last layer is as initialised: its bias is 0, or all lies within PyTorch's bounds."""
    layers = [part for part in module.modules() if isinstance(part, nn.Linear | nn.modules.conv._ConvNd)]
    if not layers:
        return False
    weight, bias = layers[-1].weight, layers[-1].bias
    if bias is not None and not bias.any():
        return True
    bound = weight[0].numel() ** -0.5
    return all(tensor is None or bool(tensor.abs().max() <= bound) for tensor in (weight, bias))


def _question(values: Tensor, meaning: Meaning) -> str:
    labels = flag("labels", like="FILE")
    if meaning.locates:
        return (
            f"The model gives a map with values from {values.min():.3g} to {values.max():.3g}, and nothing shows that "
            f"they are the logits of a mask; if they are, give {flag('task', 'segmentation')} or {labels}. "
            f"{_for_measurements()} If they are a detector's head, give {flag('task', 'detection')}."
        )
    tasks = ("binary",) if meaning.width == 1 else ("classification", "multilabel")
    return (
        f"The model gives {join_first(f'{value:.4g}' for value in values[0].tolist())} for a test image, and nothing "
        f"shows that it gives logits; if it does, give {', '.join(flag('task', task) for task in tasks)} or {labels}. "
        f"{_for_measurements()} If they are features, give {flag('task', 'embedding')}."
    )


def _kind_of_labels(
    source: DataSource, classes: Classes, meaning: Meaning, spec: InputSpec, steps: Preprocessing
) -> Literal["class", "tags", "mask", "numbers"] | None:
    """Returns the kind of label that fits the outputs. Why none fits is reported when the data is opened for use."""

    def opened(kind: str) -> Dataset | None:
        if not isinstance(source, Path):  # it is drawn only once, so its errors and notices must show now
            open_source(source, spec, steps, None, kind)
        with suppress(UsageError), silenced(_DATA_LOGGER):
            data = open_source(source, spec, steps, classes, kind)
            return None if data.all_labels is None else data
        return None

    if meaning.locates:
        return "mask" if opened("mask") else None
    if isinstance(source, Path) and source.is_dir():
        return "class" if 2 <= len(class_folders(source)) <= meaning.class_count else None
    if isinstance(source, Path) and is_named(source):
        return "class"
    as_tags = opened("tags") if meaning.width > 1 else None
    if as_tags is None:
        if opened("class"):
            return "class"
        return "numbers" if opened("numbers") else _kind_of_names(opened("identity"), meaning)
    with_several = np.mean(as_tags.all_labels.sum(axis=1) > 1)
    return "tags" if with_several > _STRAY_SHARE or (with_several and not opened("class")) else "class"


def _known_classes(source: DataSource, wanted: ModelSettings, model: LoadedModel, count: int) -> Classes:
    """Returns the user's classes, else the model's, else those that the data declares, and else numbers."""
    with suppress(UsageError, OSError), silenced(_DATA_LOGGER):
        if given := given_classes(wanted, (count,)):
            return given
        if model.classes and len(model.classes.labels) == count:
            return model.classes
        if isinstance(source, Path) and (names := tag_names(source)) and len(names) == count:
            return Classes(labels=names)
    return Classes.numbered(count)


def _kind_of_names(data: Dataset | None, meaning: Meaning) -> Literal["class", "tags"] | None:
    """Judges labels that are names which the model does not know."""
    names = [name for name in data.label_names if not _is_number(name)] if data else []
    pieces = [piece for name in names for piece in _TAG.findall(name)]
    if len(set(pieces)) < len(pieces) and len(set(pieces)) <= meaning.width:
        return "tags"
    return "class" if 2 <= len(names) <= meaning.class_count else None


def _is_number(name: str) -> bool:
    return all(piece.replace(".", "", 1).isdecimal() for piece in _TAG.findall(name))
