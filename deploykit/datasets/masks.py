"""Reads a folder of images beside a folder of masks, in which each pixel's value is its class."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from deploykit.core.annotations import VOID, ClassMap, TrueMask
from deploykit.core.classes import Classes
from deploykit.datasets.folders import first_folder, photos_by_stem
from deploykit.datasets.image_sizes import upright_size_of
from deploykit.datasets.labels import ClassIndex
from deploykit.errors import UsageError, first_line, some
from deploykit.host.textfiles import read_text

log = logging.getLogger(__name__)

_IMAGE_FOLDERS = ("images", "JPEGImages")
_MASK_FOLDERS = ("masks", "labels", "annotations", "SegmentationClass")
_NAMES_FILE = "classes.txt"
_MASKS_TO_JUDGE = 40
_USUAL_VOID = 255
_NO_CLASS = -2

# The ids of the 19 classes that Cityscapes trains on (Cordts et al. 2016), in their order. GTA5 has the same ids.
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_LAST_CITYSCAPES_ID = 34


@dataclass(frozen=True, eq=False)
class MaskFile(TrueMask):
    path: Path
    class_of_value: ClassMap
    """One for each value of 16 bits."""

    def __str__(self) -> str:
        return str(self.path)

    def read(self) -> ClassMap:
        values = _values_in(self.path)
        classes: ClassMap = self.class_of_value[values]
        if classes.min() == _NO_CLASS:
            count = int(self.class_of_value.max()) + 1
            raise UsageError(
                f"{self.path} holds the value {values[classes == _NO_CLASS][0]}, which is no class; number the classes "
                f"from 0 to {count - 1}, mark void with {count} or {_USUAL_VOID}, and save masks as PNG."
            )
        return classes


def mask_folders(root: Path) -> tuple[Path, Path] | None:
    """Returns the folder of images and that of masks, or None if `root` does not hold both."""
    images, masks = first_folder(root, _IMAGE_FOLDERS), first_folder(root, _MASK_FOLDERS)
    return (images, masks) if images and masks else None


def read_masks(image_folder: Path, mask_folder: Path, classes: Classes) -> tuple[list[Path], list[MaskFile]]:
    """Pairs each mask with the image of its name.

    Raises:
        UsageError: A mask has no image or another size than its image, or one of a sample holds a wrong value.
    """
    images, masks = photos_by_stem(image_folder), photos_by_stem(mask_folder)
    if not masks:
        raise UsageError(f"{mask_folder} holds no masks; give a PNG for each image, under the image's name.")
    if orphans := [file for name, file in masks.items() if name not in images]:
        raise UsageError(f"{image_folder} has no image for {some(orphans, 3)}; give each mask the name of its image.")
    if unlabelled := sorted(images.keys() - masks.keys()):
        log.warning(
            "%d images of %s have no mask, and are left out: %s.", len(unlabelled), image_folder, some(unlabelled)
        )
    _check_sizes([(images[name], mask) for name, mask in masks.items()])

    files = list(masks.values())
    sample = files[:: max(1, len(files) // _MASKS_TO_JUDGE)]
    values = {value for file in sample for value in np.flatnonzero(np.bincount(_values_in(file).ravel())).tolist()}
    class_of_value = _class_of_each_value(values, mask_folder, classes)
    if (class_of_value[list(values)] == _NO_CLASS).any():
        for file in sample:
            MaskFile(file, class_of_value).read()  # names the first that is wrong
    return [images[name] for name in masks], [MaskFile(file, class_of_value) for file in files]


def mask_names(root: Path) -> tuple[str, ...]:
    """The lines of a `classes.txt` in the folder or in the one above it. Empty if there is none."""
    for folder in (root, root.absolute().parent):
        if (folder / _NAMES_FILE).is_file():
            return tuple(line.strip() for line in read_text(folder / _NAMES_FILE, 1).splitlines() if line.strip())
    return ()


def _check_sizes(pairs: Sequence[tuple[Path, Path]]) -> None:
    wrong = []
    for image, mask in pairs:
        theirs, own = upright_size_of(image), upright_size_of(mask)
        if theirs and own and own != theirs:
            wrong.append(f"{mask} is {own[1]}x{own[0]} and its image {theirs[1]}x{theirs[0]}")
    if wrong:
        raise UsageError(f"A mask must have the size of its upright image, but {some(wrong, 3)}; resize or remove it.")


def _class_of_each_value(values: set[int], folder: Path, classes: Classes) -> ClassMap:
    """`values` are those of a sample of the masks."""
    count = len(classes.labels)
    table = np.full(2**16, _NO_CLASS, np.int16)
    table[[_USUAL_VOID, -1]] = VOID
    if count == len(_CITYSCAPES_IDS) and count < max(values - {_USUAL_VOID}, default=0) <= _LAST_CITYSCAPES_ID:
        log.info("The masks of %s hold Cityscapes' ids, which are mapped to its 19 training classes.", folder)
        table[: _LAST_CITYSCAPES_ID + 1] = VOID
        table[list(_CITYSCAPES_IDS)] = range(count)
    elif count == 2 and values == {0, _USUAL_VOID}:
        log.info("The masks of %s are black and white, so white is class 1.", folder)
        table[[0, _USUAL_VOID]] = 0, 1
    else:
        table[count] = VOID
        table[:count] = _indices_by_name(mask_names(folder.parent), classes) or range(count)
    return table


def _indices_by_name(names: Sequence[str], classes: Classes) -> list[int] | None:
    """The data may list the model's classes in another order."""
    index = ClassIndex(classes)
    matches = [index.matches(name) for name in names]
    if len(names) != len(classes.labels) or any(len(found) != 1 for found in matches):
        return None
    return [found[0] for found in matches]


def _values_in(file: Path) -> NDArray[Any]:
    try:
        with Image.open(file) as image:
            values = np.asarray(ImageOps.exif_transpose(image))
    except Exception as error:  # on a damaged file, a decoder may raise nearly anything
        raise UsageError(f"The mask {file} cannot be read ({first_line(error)}); replace or remove it.") from error
    if values.ndim == 3:
        colours = values[..., :3] if values.shape[2] > 2 else values[..., :1]
        if (colours != colours[..., :1]).any():
            raise UsageError(f"The mask {file} holds colours; save each pixel's class index, as a grey or palette PNG.")
        values = values[..., 0]
    return values.astype(np.uint16)
