"""Reads the values of masks, and works out which class each stands for."""

import logging
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from deploykit.common.core.annotations import VOID, ClassMap
from deploykit.common.core.classes import Classes
from deploykit.common.datasets.labels import ClassIndex
from deploykit.errors import UsageError, first_line, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

NO_CLASS = -2
_VALUES = 2**16
_WHITE = 255
_WHITES = [_WHITE, _VALUES - 1]  # of 8 and of 16 bits
_JPEG_NOISE = 32
_MASKS_TO_JUDGE = 40
_PIXELS_TO_JUDGE = 50_000_000
_VOID_NAME = re.compile(r"_*(void|unlabell?ed|ignored?|unknown|background)_*", re.IGNORECASE)

# The ids of the 19 classes that Cityscapes trains on (Cordts et al. 2016), in their order. GTA5 has the same ids.
_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_LAST_CITYSCAPES_ID = 34


@dataclass(frozen=True, eq=False)
class Numbering:
    class_of_value: ClassMap
    """For each value of 16 bits: its class, VOID or NO_CLASS."""
    rival: ClassMap | None = None
    """The same if the classes counted from 1 in place of 0, or the reverse. None if that is ruled out."""
    is_guess: bool = False
    """Whether the data leaves open which of those two is meant, so that only a trained model can tell."""


class MaskSurvey(NamedTuple):
    """What the masks that were looked at hold."""

    pixels: NDArray[np.int64]
    """How many there are of each value."""
    first_files: dict[int, Path]
    """A mask for each value that occurs."""
    has_white_beside_one: bool
    """Whether any one mask holds both 1 and white."""


def numbering_of(survey: MaskSurvey, classes: Classes, names: Mapping[int, str], where: Path) -> Numbering:
    """Chooses the numbering that the values of the masks, the `names` that the data gives them, and the model allow."""
    count, pixels, values = len(classes.labels), survey.pixels, set(survey.first_files)
    named = _named_values(names, classes, where)
    order = named or list(range(count))
    is_white_void = _WHITE in names and _WHITE not in order
    if count == 2 and _is_black_and_white(pixels) and not is_white_void:
        white = order.index(max(order))
        log.info("The masks of %s are black and white, so white is the class %s.", where, classes.labels[white])
        table = np.full(_VALUES, NO_CLASS, np.int16)
        table[:128], table[128 : _WHITE + 1], table[-1] = 1 - white, white, white
        return Numbering(table)
    if named and sorted(names) != list(range(count)):
        return Numbering(_table(named, void=[0, *names]))

    _refuse_unclear_values(survey, count, where)
    if count == len(_CITYSCAPES_IDS) and count < max(values - {*_WHITES}, default=0) <= _LAST_CITYSCAPES_ID:
        log.info("The masks of %s hold Cityscapes' ids, which are mapped to its 19 training classes.", where)
        return Numbering(_table(_CITYSCAPES_IDS, void=range(_LAST_CITYSCAPES_ID + 1)))

    from_zero, from_one = _table(order, void=[count]), _table([value + 1 for value in order], void=[0])
    if classes.reduce_labels is False:
        return Numbering(from_zero)
    if classes.reduce_labels or (count in values and 0 not in values):
        log.info("The classes in the masks of %s count from 1, and 0 is void.", where)
        return Numbering(from_one, rival=from_zero)
    is_guess = count in values and len(names) != count
    if is_guess:
        message = "Took %d in the masks of %s as void; if 0 is void instead, give %s."
        log.warning(message, count, where, flag("reduce_labels"))
    return Numbering(from_zero, rival=from_one, is_guess=is_guess)


def _table(value_of_class: Sequence[int], void: Sequence[int]) -> ClassMap:
    table = np.full(_VALUES, NO_CLASS, np.int16)
    table[[*_WHITES, *void]] = VOID
    table[list(value_of_class)] = range(len(value_of_class))
    return table


def survey_masks(files: Sequence[Path], class_count: int) -> MaskSurvey:
    """Looks at a sample of the masks, or at all if the numbering would rest on a value that the sample lacks."""
    pixels, first_files, white_beside_one = np.zeros(_VALUES, np.int64), dict[int, Path](), False
    for seen, file in enumerate(random.Random(0).sample(files, len(files)), 1):
        own = np.bincount(values_in(file).ravel(), minlength=_VALUES)
        pixels += own
        first_files = dict.fromkeys(np.flatnonzero(own).tolist(), file) | first_files
        white_beside_one |= bool(own[1] and own[_WHITE])
        is_white_open = class_count == 2 and not white_beside_one and (pixels[_WHITE] or not pixels[1])
        is_enough = seen >= _MASKS_TO_JUDGE and pixels.sum() >= _PIXELS_TO_JUDGE
        if is_enough and pixels[0] and not is_white_open:
            break
    return MaskSurvey(pixels, first_files, white_beside_one)


def _is_black_and_white(pixels: NDArray[np.int64]) -> bool:
    """Tells whether the masks are binary. Blurred borders leave shades near white, and less grey than white."""
    if pixels[[0, *_WHITES]].sum() == pixels.sum():
        return True
    grey, near_white = pixels[_JPEG_NOISE : _WHITE - _JPEG_NOISE], pixels[_WHITE - _JPEG_NOISE : _WHITE]
    return bool(near_white.any() and grey.sum() < near_white.sum() + pixels[_WHITE])


def _refuse_unclear_values(survey: MaskSurvey, count: int, where: Path) -> None:
    values, files = set(survey.first_files), survey.first_files.values()
    if jpeg := next((file for file in files if file.suffix.lower() in (".jpg", ".jpeg")), None):
        raise UsageError(
            f"{jpeg} is a JPEG, which blurs class indices, so only black and white masks for two classes may be; "
            "save the masks as PNG."
        )
    if not values & {*_WHITES}:
        return
    if values <= {0, *_WHITES} and count < _WHITE:
        raise UsageError(
            f"The masks of {where} are black and white, and the model has {count} classes; name the class of each "
            "value in a classes.txt, with a line such as `255,road` for every class."
        )
    if count == 2 and 1 in values and not survey.has_white_beside_one:
        raise UsageError(
            f"Some masks of {where} mark pixels with 1 and others with 255, which may be the same class or void; save "
            "all with one value, or add a classes.txt with lines such as `0,background`, `1,object` and `255,void`."
        )


def _named_values(names: Mapping[int, str], classes: Classes, where: Path) -> list[int] | None:
    """Returns the value of each class, by its name or else by its order. None if the names do not cover the classes."""
    count, index = len(classes.labels), ClassIndex(classes)
    by_name = {found[0]: value for value, name in names.items() if len(found := index.matches(name)) == 1}
    unnamed = [number for number in range(count) if number not in by_name]
    left = [value for value in names if value not in by_name.values()]
    if len(left) > len(unnamed):
        left = [value for value in left if not _VOID_NAME.fullmatch(names[value])]
    if len(names) < count or (not by_name and len(left) != count):
        return None
    values = [value for _, value in sorted([*by_name.items(), *zip(unnamed, left, strict=False)])]
    if unnamed and (len(left) != len(unnamed) or (len(unnamed) > 1 and values != sorted(values))):
        raise UsageError(
            f"The class names of {where} lack the model's {join_first(classes.labels[number] for number in unnamed)}, "
            "and have another order than its own; give them the model's names."
        )
    if max(names) >= _VALUES:
        raise UsageError(f"The class names of {where} have the value {max(names)}; a mask holds up to {_VALUES - 1}.")
    return values


def values_in(file: Path) -> NDArray[np.uint16]:
    """Reads a mask as a viewer shows it: its grey levels, its palette's indices, or else its transparency."""
    try:
        with Image.open(file) as image:
            tolerance = _JPEG_NOISE if image.format == "JPEG" else 0
            values = np.asarray(ImageOps.exif_transpose(image))
    except Exception as error:  # on a damaged file, a decoder may raise nearly anything
        raise UsageError(f"The mask {file} cannot be read ({first_line(error)}); replace or remove it.") from error
    if values.ndim == 3:
        colours = values[..., :3] if values.shape[2] > 2 else values[..., :1]
        is_only_alpha = values.shape[2] in (2, 4) and not values[..., -1].all() and (colours == colours[0, 0]).all()
        if not is_only_alpha and np.abs(colours[..., :1].astype(np.int16) - colours).max() > tolerance:
            raise UsageError(f"The mask {file} holds colours; save each pixel's class index, as a grey or palette PNG.")
        values = values[..., -1 if is_only_alpha else 0]
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise UsageError(f"The mask {file} holds fractions; save each pixel's class index, as a grey or palette PNG.")
    return values.astype(np.int32).astype(np.uint16)  # -1 becomes white, which is void
