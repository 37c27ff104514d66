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
from deploykit.common.datasets.dataset import column_names, declared_names, tag_names
from deploykit.common.datasets.folders import class_folders, walk
from deploykit.common.datasets.label_files import read_label_file
from deploykit.common.host.textfiles import as_text
from deploykit.common.tasks.registry import make_task
from deploykit.compiler.graphs.network import Network
from deploykit.compiler.meaning.reader import Reader
from deploykit.compiler.meaning.task import scores_classes
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.errors import UsageError, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_WITH_BOXES_OR_MASKS = ("detection", "segmentation")
_READERS_OF_NAMES = {"multilabel": tag_names, "regression": column_names}
_READERS_OF_NAMES |= dict.fromkeys(_WITH_BOXES_OR_MASKS, declared_names)
_FILES_OF_A_CLASS = 40
_FILES_OF_NUMBERED_CLASSES = 200

Ask = Callable[[Path, int], list[tuple[int, float] | None]]
"""Gives the model's best class and its score for up to so many files of a folder, or None where it has no answer."""


def name_classes(plan: Plan, model: LoadedModel, network: Network, reader: Reader) -> Classes:
    """Returns the names that the user gave, else the model's own, else those of the data, and else numbers."""
    wanted, meaning, ask = plan.recipe, network.objective.meaning, _asking(model, network, reader)
    if wanted.reduce_labels is not None and meaning.task != "segmentation":
        raise UsageError(f"{flag('reduce_labels')} is for masks, and the task is {meaning.task}; leave it out.")
    if meaning.task == "embedding" or (meaning.task == "regression" and meaning.locates):
        if wanted.labels is not None:
            kind = "Maps" if meaning.locates else "Embeddings"
            raise UsageError(f"{kind} have no classes; leave out {flag('labels')}, or give another {flag('task')}.")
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
        if meaning.task == "segmentation" and wanted.task == "auto":
            raise UsageError(f"{error} If the model is a detector, give {flag('task', 'detection')}.") from error
        if not _is_one_logit(meaning):
            raise
        raise UsageError(f"{error} One logit counts as two outputs: name the negative, then the positive.") from error
    classes = classes or _classes_of_data(plan, model, meaning, ask) or _numbered(meaning, counts)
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


def _classes_of_data(plan: Plan, model: LoadedModel, meaning: Meaning, ask: Ask) -> Classes | None:
    """Takes the names that the data declares for its tags, boxes, masks or numbers, or else its class folders'."""
    if read_names := _READERS_OF_NAMES.get(meaning.task):
        for path in (source for source in (plan.data, plan.val) if isinstance(source, Path)):
            names = read_names(path)
            if names and len(names) in _label_counts(model, meaning):
                log.warning("The model has no class names, so they are those of %s: %s.", path, join_first(names))
                return Classes(labels=names)
    if scores_classes(meaning.task) and (folders := _names_of_folders(plan, meaning, ask)):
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


def _asking(model: LoadedModel, network: Network, reader: Reader) -> Ask:
    meaning = network.objective.meaning
    task = make_task(Classes.numbered(meaning.class_count), meaning)

    def best_class(file: Path) -> tuple[int, float] | None:
        if model.origin.random_weights or not (rows := reader.read(file)):
            return None
        answer = task.merge(task.answers(network.objective.run(network, [reader.graph_input(np.stack(rows))])))
        (shown,) = task.show([answer], topk=1)
        return next(((best.index, best.score) for best in shown.predictions), None)

    return lambda folder, most: [best_class(file) for file in islice(walk(folder, bool(model.clip_axes)), most)]


def _names_of_folders(plan: Plan, meaning: Meaning, ask: Ask) -> list[str] | None:
    """Returns the names of the class folders in the order of the outputs. Where two are possible, the model decides."""
    count = meaning.class_count
    found = {root: class_folders(root) for root in (plan.val, plan.data) if isinstance(root, Path) and root.is_dir()}
    found = {root: names for root, names in found.items() if len(names) == count}
    for root, names in found.items():
        is_numbered = all(name.isdecimal() for name in names)
        if is_numbered and names == sorted(names, key=int) and int(names[-1]) == count - 1:
            continue  # they are only the outputs' indices
        if count > meaning.width:
            return _negative_then_positive(root, names, ask)
        if is_numbered:
            return _as_numbers_or_as_text(root, names, ask)
        if root == plan.data:
            log.warning("The model has no class names, so they are the folders of %s, in sorted order.", root)
            return list(map(as_text, names))
    return None


def _negative_then_positive(root: Path, names: list[str], ask: Ask) -> list[str]:
    """Takes the folder that the model scores higher as the positive. An untrained model gets the sorted order."""
    first, second = (
        [score if index == 1 else 1 - score for index, score in filter(None, ask(root / name, _FILES_OF_A_CLASS))]
        for name in names
    )
    names, reason = list(map(as_text, names)), "it sorts last"
    if first and second:
        reason = "the model scores it higher"
        if np.mean(first) > np.mean(second):
            names.reverse()
    remedy = f"{flag('labels')} sets the order"
    log.warning("The positive class is the folder %r of %s, since %s; %s.", names[1], root, reason, remedy)
    return names


def _as_numbers_or_as_text(root: Path, by_text: list[str], ask: Ask) -> list[str]:
    """Orders folders that are named by numbers. ImageFolder sorts them as text, so that 10 comes before 2."""
    by_number = sorted(by_text, key=int)
    disputed = [name for name, other in zip(by_text, by_number, strict=True) if name != other]
    if not disputed:
        return by_number
    asked = disputed[:: max(1, len(disputed) // _FILES_OF_NUMBERED_CLASSES)]
    each = max(1, _FILES_OF_NUMBERED_CLASSES // len(asked))
    answers = [(name, answer) for name in asked for answer in ask(root / name, each)]
    right_by_text, right_by_number = (
        sum(order[answer[0]] == name for name, answer in answers if answer) for order in (by_text, by_number)
    )
    message = "The classes are the folders of %s %s: the model is right on %d of %d inputs that way, and on %d %s."
    # A model that knows nothing of this data must not decide by luck.
    if right_by_text > 2 * right_by_number and right_by_text > len(answers) / 4:
        order = "sorted as text (0, 1, 10, 11, 2, ...), as ImageFolder sorts them"
        log.warning(message, root, order, right_by_text, len(answers), right_by_number, "in the order of the numbers")
        return by_text
    order = "in the order of their numbers"
    log.info(message, root, order, right_by_number, len(answers), right_by_text, "if they are sorted as text")
    return by_number
