"""Labels that are masks, in which each pixel's value stands for its class."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.annotations import VOID, ClassMap, TrueMask
from deploykit.common.core.classes import Classes
from deploykit.common.core.geometry import Framing
from deploykit.common.datasets.coco import Coco
from deploykit.common.datasets.image_sizes import upright_size_of
from deploykit.common.datasets.kinds.base import FileForEachPhoto, Shape
from deploykit.common.datasets.label_files import read_numbered_names
from deploykit.common.datasets.listed_files import find_files
from deploykit.common.datasets.mask_values import NO_CLASS, Numbering, numbering_of, survey_masks, values_in
from deploykit.common.datasets.pairing import Pairs, find_masks
from deploykit.common.datasets.tables import MEDIA_NAME, Table
from deploykit.errors import UsageError, join_first
from deploykit.spelling import override

log = logging.getLogger(__name__)

_NAMES_FILES = ("classes.txt", "_classes.csv")  # the second is Roboflow's


@dataclass(frozen=True, eq=False)
class MaskFile(TrueMask):
    path: Path
    numbering: Numbering

    def __str__(self) -> str:
        return str(self.path)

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


@dataclass(frozen=True, eq=False)
class _MovedMask(TrueMask):
    classes: ClassMap

    def read(self) -> ClassMap:
        return self.classes


class Masks(FileForEachPhoto):
    """A label is a `TrueMask`."""

    name = "masks"
    file_name = "mask"
    advice = "give a folder in which each image has a mask of its name, as in `images` and `masks`"
    shapes = ("mask",)

    def find(self, root: Path) -> Pairs:
        return find_masks(root)

    def listed(self, table: Table) -> dict[Path, Path]:
        """Takes the masks that the lines name after their photos, if they do."""
        names = [row.cell(table.columns_before_path) for row in table.rows]
        if not any(map(MEDIA_NAME.search, names)):
            return super().listed(table)
        rows = zip(table.files(), find_files(names, table.path), names, strict=True)
        return {photo: mask for photo, mask, name in rows if name}

    def from_files(self, files: Mapping[Path, Path], root: Path, classes: Classes) -> list[MaskFile]:
        """Checks the size of every mask, and works out their numbering from a sample."""
        wrong = []
        for photo, mask in files.items():
            theirs, own = upright_size_of(photo), upright_size_of(mask)
            if theirs and own and own != theirs:
                wrong.append(f"{mask} is {own[1]}x{own[0]} and its image {theirs[1]}x{theirs[0]}")
        if wrong:
            raise UsageError(
                f"A mask must have the size of its upright image, but {join_first(wrong, 3)}; resize or remove it."
            )
        survey = survey_masks(list(files.values()), len(classes.labels))
        numbering = numbering_of(survey, classes, mask_names(root), root)
        for value, file in survey.first_files.items():
            if numbering.class_of_value[value] == NO_CLASS:
                MaskFile(file, numbering).read()  # raises the error that names it
        return [MaskFile(mask, numbering) for mask in files.values()]

    def from_coco(self, coco: Coco, classes: Classes) -> None:
        log.warning("Masks are not read from COCO's polygons, so %s is unlabelled; save them as PNG.", coco.path)

    def balanced_weights(self, labels: list[TrueMask], count: int) -> NDArray[np.float64]:
        pixels = sum(np.bincount(mask.read().ravel() - VOID, minlength=count + 1)[1:] for mask in labels)
        return np.asarray(np.sum(pixels) / (count * np.maximum(pixels, 1)))

    def check_learnable(self, labels: list[MaskFile], path: Path) -> None:
        if labels[0].numbering.is_guess:
            raise UsageError(
                f"The masks of {path} hold one value more than there are classes; give {override('reduce_labels=true')}"
                f" if 0 is void, or {override('reduce_labels=false')} if the highest value is."
            )

    def shapes_of(self, label: TrueMask) -> dict[Shape, NDArray[Any]]:
        return {"mask": label.read()}

    def moved(self, label: TrueMask, shapes: dict[Shape, NDArray[Any]]) -> TrueMask:
        return _MovedMask(shapes["mask"])

    def targets(self, labels: Sequence[TrueMask], framings: Sequence[Framing]) -> NDArray[np.int64]:
        """Takes the nearest pixel of the mask for each of the input. Padding is void."""
        masks = []
        for label, framing in zip(labels, framings, strict=True):
            mask = label.read()
            rows, columns = (
                np.floor(centres).clip(-1, side).astype(np.intp) + 1
                for centres, side in zip(framing.centres_in_source(), mask.shape, strict=True)
            )
            masks.append(np.pad(mask, 1, constant_values=VOID)[rows[:, None], columns])
        return np.array(masks, np.int64)


def mask_names(root: Path) -> dict[int, str]:
    """Returns the name of each value, from a `classes.txt` in the folder or in the one above it, if there is one."""
    files = (folder / name for folder in (root, root.absolute().parent) for name in _NAMES_FILES)
    return next((read_numbered_names(file) for file in files if file.is_file()), {})
