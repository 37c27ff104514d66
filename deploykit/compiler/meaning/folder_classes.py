"""Names classes after the data's folders. Where those have two possible orders, the model's answers decide."""

import logging
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np

from deploykit.common.core.outputs import Meaning
from deploykit.common.datasets.folders import class_folders, walk
from deploykit.common.host.textfiles import as_text
from deploykit.compiler.planning.plan import Plan
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_FILES_OF_A_CLASS = 40
_FILES_OF_NUMBERED_CLASSES = 200

Answer = tuple[int, float] | None
"""The model's best class for a file and that class's score, or None if it has no answer."""
BestClass = Callable[[Path], Answer]
Ask = Callable[[Path, int], list[Answer]]
"""Gives the answers for up to so many files of a folder."""


def names_of_folders(plan: Plan, meaning: Meaning, clips: bool, best: BestClass) -> list[str] | None:
    """Returns the names of the class folders in the order of the outputs."""

    def ask(folder: Path, most: int) -> list[Answer]:
        return [best(file) for file in islice(walk(folder, clips), most)]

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
