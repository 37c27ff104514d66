"""Names a model's classes, in the way that its task needs."""

import logging
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from deploykit.common.config.sections import ModelSettings
from deploykit.common.core.classes import BACKGROUND, Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.datasets.dataset import declared_names, tag_names
from deploykit.common.datasets.folders import class_folders, walk
from deploykit.common.datasets.label_files import read_label_file
from deploykit.common.host.textfiles import as_text
from deploykit.compiler.meaning.numbered_classes import numbered_classes
from deploykit.compiler.planning.plan import DataPlan
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.errors import UsageError, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_FILES_OF_A_CLASS = 40

BestClass = Callable[[Path], tuple[int, float] | None]
"""Gives the model's best class for a file and that class's score, or None if it has no answer."""


def name_classes(
    wanted: ModelSettings, model: LoadedModel, meaning: Meaning, data: DataPlan, best: BestClass
) -> Classes:
    """Returns the names that the user gave, else the model's own, else those of the data, and else numbers.

    Raises:
        UsageError: The given labels or the given number of classes do not fit the model.
    """
    if wanted.reduce_labels is not None and meaning.task != "segmentation":
        raise UsageError(f"{flag('reduce_labels')} is for masks, and the task is {meaning.task}; leave it out.")
    if meaning.task == "embedding":
        if wanted.labels is not None:
            raise UsageError(
                "A model that gives embeddings has no classes; "
                f"leave out {flag('labels')}, or give another {flag('task')}."
            )
        return Classes(labels=())
    if isinstance(wanted.labels, Path) and not wanted.labels.exists():
        raise UsageError(
            f"There is no file {wanted.labels}; give {flag('labels')} a file with one class name on each line."
        )
    if meaning.task == "segmentation":
        reduce_labels = wanted.reduce_labels
        if reduce_labels is None and model.classes:
            reduce_labels = model.classes.reduce_labels
        return _classes_of_places(wanted, model, meaning, data).model_copy(update={"reduce_labels": reduce_labels})
    if meaning.locates:
        return _classes_of_places(wanted, model, meaning, data)
    if meaning.task == "binary" and meaning.width == 1:
        return _classes_of_one_logit(wanted, model, data, best)

    has_names = wanted.labels is not None or model.own_labels or _own_classes(model, meaning.width)
    if meaning.task == "multilabel" and not has_names:
        for path in filter(None, (data.path, data.val_path)):
            names = tag_names(path)
            if names and len(names) == meaning.width:
                log.warning("The model has no class names, so they are those of %s, in its order.", path)
                return Classes(labels=names)
    return _classes_of_outputs(wanted, model, meaning.width, data, best)


def _classes_of_outputs(
    wanted: ModelSettings, model: LoadedModel, outputs: int, data: DataPlan, best: BestClass
) -> Classes:
    """Names the classes of a model that has one output for each."""
    if wanted.num_classes not in (None, outputs):
        raise UsageError(
            f"{flag('num_classes')} is {wanted.num_classes}, but {model.origin.name} has {outputs} outputs."
        )
    if isinstance(wanted.labels, Path):
        return read_label_file(wanted.labels, outputs)
    if wanted.labels:
        if len(wanted.labels) != outputs:
            raise UsageError(f"The recipe lists {len(wanted.labels)} labels, but the model has {outputs} outputs.")
        return Classes(labels=wanted.labels)
    if own := _own_classes(model, outputs):
        if wanted.checkpoint and not model.own_labels:
            log.info(
                f"Labels are those of %s; if the checkpoint has other classes, give {flag('labels')}.",
                model.origin.name,
            )
        return own
    if of_folders := _classes_of_folders(data, outputs, bool(model.clip_axes), best):
        return of_folders
    _warn_of_indices()
    return Classes.numbered(outputs)


def _classes_of_folders(data: DataPlan, outputs: int, clips: bool, best: BestClass) -> Classes | None:
    """Takes the names of the class folders, if there is one for each output."""

    def best_index(file: Path) -> int | None:
        answer = best(file)
        return answer[0] if answer else None

    for root in filter(None, (data.val_path, data.path)):
        if root.is_dir() and (numbered := numbered_classes(root, outputs, clips, best_index)):
            return numbered
    if data.path and data.path.is_dir():
        folders = class_folders(data.path)
        if len(folders) == outputs and not all(name.isdecimal() for name in folders):
            log.warning("The model has no class names, so they are the folders of %s, in sorted order.", data.path)
            return Classes(labels=tuple(map(as_text, folders)))
    return None


def _classes_of_places(wanted: ModelSettings, model: LoadedModel, meaning: Meaning, data: DataPlan) -> Classes:
    """Where class 0 is the background, names may be given with it or without it."""
    count = meaning.class_count
    may_skip_class_0 = model.detector is not None and model.detector.may_skip_class_0 and count > 1
    has_background = meaning.background == "first" or count > meaning.width or may_skip_class_0
    counts = (count, count - 1) if has_background else (count,)

    def completed(classes: Classes) -> Classes:
        return classes if len(classes.labels) == count else Classes(labels=(BACKGROUND, *classes.labels))

    if wanted.num_classes not in (None, *counts):
        raise UsageError(f"{flag('num_classes')} is {wanted.num_classes}, but {model.origin.name} has {count} classes.")
    if isinstance(wanted.labels, Path):
        for without_background in counts[1:]:
            with suppress(UsageError):
                return completed(read_label_file(wanted.labels, without_background))
        return read_label_file(wanted.labels, count)
    if wanted.labels:
        if len(wanted.labels) not in counts:
            raise UsageError(f"The recipe lists {len(wanted.labels)} labels, but the model has {count} classes.")
        return completed(Classes(labels=wanted.labels))
    if own := _own_classes(model, count):
        return own
    for path in filter(None, (data.path, data.val_path)):
        names = declared_names(path)
        if names and len(names) in counts:
            log.warning("The model has no class names, so they are those of %s: %s.", path, join_first(names))
            return completed(Classes(labels=names))
    _warn_of_indices()
    numbered = Classes.numbered(count)
    if has_background:
        return Classes(labels=(BACKGROUND, *numbered.labels[1:]))
    return numbered


def _own_classes(model: LoadedModel, count: int) -> Classes | None:
    """Returns the model's classes if there are `count` of them, and they have names or came with its weights."""
    classes = model.classes
    if classes and len(classes.labels) == count and (classes.named or model.own_labels):
        return classes
    return None


def _classes_of_one_logit(wanted: ModelSettings, model: LoadedModel, data: DataPlan, best: BestClass) -> Classes:
    """Names the negative and then the positive. A single name is the positive's."""
    if wanted.num_classes not in (None, 1, 2):
        raise UsageError(
            f"{flag('num_classes')} is {wanted.num_classes}, but {model.origin.name} has one output; leave it out."
        )
    given = _given_names(wanted, model)
    if given == ("0",):  # the name that deploykit 0.1 gave a single output
        given = None
    if given and len(given) == 1:
        return Classes(labels=(f"not {given[0]}", given[0]))
    if given and len(given) == 2:
        return Classes(labels=given)
    if given:
        raise UsageError(
            f"The model has one output and there are {len(given)} labels; name the negative, then the positive."
        )
    for root in filter(None, (data.val_path, data.path)):
        folders = class_folders(root) if root.is_dir() else []
        if len(folders) == 2 and folders != ["0", "1"]:
            return _folders_in_order(root, folders, bool(model.clip_axes), best)
    log.warning(
        f"The model has no class names, so the positive is 1; {flag('labels')} names the negative, then the positive."
    )
    return Classes.numbered(2)


def _given_names(wanted: ModelSettings, model: LoadedModel) -> tuple[str, ...] | None:
    if isinstance(wanted.labels, Path):
        try:
            return read_label_file(wanted.labels, 2).labels
        except UsageError as for_two:
            try:
                return read_label_file(wanted.labels, 1).labels
            except UsageError:
                raise UsageError(
                    f"{for_two} One logit counts as two outputs: name the negative and then the positive."
                ) from for_two
    if wanted.labels:
        return wanted.labels
    if model.classes and len(model.classes.labels) <= 2 and (model.classes.named or model.own_labels):
        return model.classes.labels
    return None


def _folders_in_order(root: Path, folders: list[str], clips: bool, best: BestClass) -> Classes:
    """The positive is the folder that the model scores higher. An untrained model gets the sorted order."""
    mean_scores = []
    for name in folders:
        answers = filter(None, map(best, islice(walk(root / name, clips), _FILES_OF_A_CLASS)))
        scores = [score if index == 1 else 1 - score for index, score in answers]
        mean_scores.append(float(np.mean(scores)) if scores else np.nan)
    reason = "it sorts last"
    if not np.isnan(mean_scores).any():
        reason = "the model scores it higher"
        if mean_scores[0] > mean_scores[1]:
            folders = folders[::-1]
    negative, positive = map(as_text, folders)
    log.warning(
        f"The positive class is the folder %r of %s, since %s; {flag('labels')} sets the order.", positive, root, reason
    )
    return Classes(labels=(negative, positive))


def _warn_of_indices() -> None:
    log.warning("The model has no class names, so labels are indices; give names with %s.", flag("labels", like="FILE"))
