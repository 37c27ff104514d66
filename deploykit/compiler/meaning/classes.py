"""Names a model's classes, in the way that its task needs."""

import logging
from contextlib import suppress
from pathlib import Path

from deploykit.common.config.sections import ModelSettings
from deploykit.common.core.classes import BACKGROUND, Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.datasets.dataset import declared_names, tag_names
from deploykit.common.datasets.label_files import read_label_file
from deploykit.compiler.meaning.folder_classes import BestClass, names_of_folders
from deploykit.compiler.meaning.task import scores_classes
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.errors import UsageError, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_WITH_BOXES_OR_MASKS = ("detection", "segmentation")


def name_classes(plan: Plan, model: LoadedModel, meaning: Meaning, best: BestClass) -> Classes:
    """Returns the names that the user gave, else the model's own, else those of the data, and else numbers.

    Raises:
        UsageError: The given labels or the given number of classes do not fit the model.
    """
    wanted = plan.recipe
    if wanted.reduce_labels is not None and meaning.task != "segmentation":
        raise UsageError(f"{flag('reduce_labels')} is for masks, and the task is {meaning.task}; leave it out.")
    if meaning.task == "embedding":
        if wanted.labels is not None:
            raise UsageError(f"Embeddings have no classes; leave out {flag('labels')}, or give another {flag('task')}.")
        return Classes(labels=())
    if isinstance(wanted.labels, Path) and not wanted.labels.exists():
        remedy = f"give {flag('labels')} a file with one class name on each line"
        raise UsageError(f"There is no file {wanted.labels}; {remedy}.")

    counts = _label_counts(model, meaning)
    if wanted.num_classes not in (None, *counts):
        name = model.origin.name
        raise UsageError(f"{flag('num_classes')} is {wanted.num_classes}, but {name} has {counts[0]} classes.")
    try:
        classes = given_classes(wanted, counts) or _own_classes(wanted, model, meaning)
    except UsageError as error:
        if not _is_one_logit(meaning):
            raise
        raise UsageError(f"{error} One logit counts as two outputs: name the negative, then the positive.") from error
    classes = classes or _classes_of_data(plan, model, meaning, best) or _numbered(meaning, counts)
    if len(classes.labels) < meaning.class_count:
        first = f"not {classes.labels[0]}" if _is_one_logit(meaning) else BACKGROUND
        classes = Classes(labels=(first, *classes.labels))
    reduce_labels = wanted.reduce_labels
    if reduce_labels is None and model.classes and meaning.task == "segmentation":
        reduce_labels = model.classes.reduce_labels
    return classes.model_copy(update={"reduce_labels": reduce_labels})


def given_classes(wanted: ModelSettings, counts: tuple[int, ...]) -> Classes | None:
    """Returns the labels that the user gave, if any. Raises UsageError unless there are as many as one of `counts`."""
    if isinstance(wanted.labels, Path):
        for count in counts:
            with suppress(UsageError):
                return read_label_file(wanted.labels, count)
        return read_label_file(wanted.labels, counts[0])  # for its error
    if wanted.labels and len(wanted.labels) not in counts:
        raise UsageError(f"The recipe lists {len(wanted.labels)} labels, but the model has {counts[0]} outputs.")
    return Classes(labels=wanted.labels) if wanted.labels else None


def _is_one_logit(meaning: Meaning) -> bool:
    return meaning.task == "binary" and meaning.width == 1


def _label_counts(model: LoadedModel, meaning: Meaning) -> tuple[int, ...]:
    """Returns how many names will do. Class 0 needs none if it is the background, or the negative of one logit."""
    count = meaning.class_count
    may_skip_class_0 = model.detector is not None and model.detector.may_skip_class_0 and count > 1
    if meaning.background == "first" or count > meaning.width or may_skip_class_0:
        return count, count - 1
    return (count,)


def _own_classes(wanted: ModelSettings, model: LoadedModel, meaning: Meaning) -> Classes | None:
    """Returns the model's classes if they fit its outputs, and have names or came with its weights."""
    own = model.classes
    if own is None or not (own.named or model.own_labels):
        return None
    names_the_positive = _is_one_logit(meaning) and len(own.labels) == 1 and own.named
    if len(own.labels) != meaning.class_count and not names_the_positive:
        return None
    if wanted.checkpoint and not model.own_labels:
        name = model.origin.name
        log.info("Labels are those of %s; if the checkpoint has other classes, give %s.", name, flag("labels"))
    return own


def _classes_of_data(plan: Plan, model: LoadedModel, meaning: Meaning, best: BestClass) -> Classes | None:
    """Takes the names that the data declares for its tags, boxes or masks, or else those of its class folders."""
    if meaning.task in ("multilabel", *_WITH_BOXES_OR_MASKS):
        for path in (source for source in (plan.data, plan.val) if isinstance(source, Path)):
            names = declared_names(path) if meaning.locates else tag_names(path)
            if names and len(names) in _label_counts(model, meaning):
                log.warning("The model has no class names, so they are those of %s: %s.", path, join_first(names))
                return Classes(labels=names)
    if scores_classes(meaning.task) and (folders := names_of_folders(plan, meaning, bool(model.clip_axes), best)):
        return Classes(labels=tuple(folders))
    return None


def _numbered(meaning: Meaning, counts: tuple[int, ...]) -> Classes:
    """Numbers the classes, and warns if the task's results show their names."""
    numbered = Classes.numbered(meaning.class_count)
    if _is_one_logit(meaning):
        remedy = f"{flag('labels')} names the negative, then the positive"
        log.warning("The model has no class names, so the positive is 1; %s.", remedy)
        return numbered
    if scores_classes(meaning.task) or meaning.task in _WITH_BOXES_OR_MASKS:
        remedy = f"give names with {flag('labels', like='FILE')}"
        log.warning("The model has no class names, so labels are indices; %s.", remedy)
    return Classes(labels=numbered.labels[-counts[-1] :])  # without a background, which has a name of its own
