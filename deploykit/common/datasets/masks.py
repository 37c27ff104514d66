"""Makes labels of the masks of photos. Each pixel's value stands for its class."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploykit.common.core.annotations import VOID, ClassMap, TrueMask
from deploykit.common.core.classes import Classes
from deploykit.common.datasets.image_sizes import upright_size_of
from deploykit.common.datasets.label_files import read_numbered_names
from deploykit.common.datasets.mask_values import NO_CLASS, Numbering, numbering_of, survey_masks, values_in
from deploykit.errors import UsageError, join_first

_NAMES_FILES = ("classes.txt", "_classes.csv")  # the second is Roboflow's


@dataclass(frozen=True, eq=False)
class MaskFile(TrueMask):
    path: Path
    numbering: Numbering

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_guess(self) -> bool:
        return self.numbering.is_guess

    def read(self) -> ClassMap:
        values, table = values_in(self.path), self.numbering.class_of_value
        classes: ClassMap = table[values]
        if classes.min() == NO_CLASS:
            raise UsageError(
                f"{self.path} holds the value {values[classes == NO_CLASS][0]}, which is no class; number the classes "
                f"from 0 to {table.max()} and mark void with 255, or name each value in a classes.txt: `128,road`."
            )
        return classes

    def read_renumbered(self) -> ClassMap | None:
        rival = self.numbering.rival
        return None if rival is None else np.maximum(rival[values_in(self.path)], VOID)


def read_masks(masks: Mapping[Path, Path], root: Path, classes: Classes) -> list[MaskFile]:
    """Makes a label of the mask of each photo.

    Raises:
        UsageError: A mask has another size than its photo, or the masks hold values that fit no numbering.
    """
    wrong = []
    for photo, mask in masks.items():
        theirs, own = upright_size_of(photo), upright_size_of(mask)
        if theirs and own and own != theirs:
            wrong.append(f"{mask} is {own[1]}x{own[0]} and its image {theirs[1]}x{theirs[0]}")
    if wrong:
        raise UsageError(
            f"A mask must have the size of its upright image, but {join_first(wrong, 3)}; resize or remove it."
        )
    survey = survey_masks(list(masks.values()), len(classes.labels))
    numbering = numbering_of(survey, classes, mask_names(root), root)
    for value, file in survey.first_files.items():
        if numbering.class_of_value[value] == NO_CLASS:
            MaskFile(file, numbering).read()  # raises the error that names it
    return [MaskFile(mask, numbering) for mask in masks.values()]


def mask_names(root: Path) -> dict[int, str]:
    """Returns the name of each value, from a `classes.txt` in the folder or in the one above it, if there is one."""
    files = (folder / name for folder in (root, root.absolute().parent) for name in _NAMES_FILES)
    return next((read_numbered_names(file) for file in files if file.is_file()), {})
