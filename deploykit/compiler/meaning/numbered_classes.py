"""Class folders that are numbers have two orders. ImageFolder sorts them as text, so that 10 comes before 2."""

import logging
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.folders import class_folders, walk

log = logging.getLogger(__name__)

_INPUTS = 200


def numbered_classes(root: Path, outputs: int, clips: bool, answer: Callable[[Path], int | None]) -> Classes | None:
    """Orders class folders that are named by numbers in the way that the model's answers bear out.

    Args:
        root: The folder that holds the class folders.
        outputs: The number of the model's outputs.
        clips: Whether the inputs are clips.
        answer: Gives the model's best output for an input, or None if it has none.

    Returns:
        The folders' names as labels. None unless there is a numbered folder for each output, and also None if the
        names are just the outputs' indices, whichever way they are sorted.
    """
    as_text = class_folders(root)
    if len(as_text) != outputs or not all(name.isdecimal() for name in as_text):
        return None
    as_numbers = sorted(as_text, key=int)
    if as_text == as_numbers:
        return None if int(as_numbers[-1]) == outputs - 1 else Classes(labels=tuple(as_numbers))

    disputed = [name for name, other in zip(as_text, as_numbers, strict=True) if name != other]
    asked = disputed[:: max(1, len(disputed) // _INPUTS)]
    each = max(1, _INPUTS // len(asked))
    answers = [(name, answer(file)) for name in asked for file in islice(walk(root / name, clips), each)]
    by_text = _count_right(answers, as_text)
    by_number = _count_right(answers, as_numbers)
    # A model that knows nothing of this data must not decide by luck.
    if by_text > 2 * by_number and by_text > len(answers) / 4:
        log.warning(
            "The classes are the folders of %s sorted as text (0, 1, 10, 11, 2, ...), as ImageFolder sorts them: "
            "the model is right on %d of %d inputs that way, and on %d in the order of the numbers.",
            root,
            by_text,
            len(answers),
            by_number,
        )
        return Classes(labels=tuple(as_text))
    log.info(
        "The classes are the folders of %s in the order of their numbers: the model is right on %d of %d inputs "
        "that way, and on %d if they are sorted as text.",
        root,
        by_number,
        len(answers),
        by_text,
    )
    return Classes(labels=tuple(as_numbers))


def _count_right(answers: list[tuple[str, int | None]], order: list[str]) -> int:
    """Counts the answers that name their input's folder, if the model's outputs are in this order."""
    return sum(index is not None and order[index] == folder for folder, index in answers)
