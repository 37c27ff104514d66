"""Checks the boxes of an annotation file against their images, and turns them into labels."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.geometry import ImageSize, areas
from deploykit.common.datasets.image_sizes import upright_size_of
from deploykit.errors import UsageError, join_first, quoted

log = logging.getLogger(__name__)

_SLACK_PIXELS = 1  # tools differ in whether they count from 0 or from 1
_LARGEST_FRACTION = 2  # a centre and a size, read as a corner and a size, add up to less
_MAX_CLIPPED_BY_ACCIDENT = 0.2

Box: TypeAlias = tuple[float, float, float, float]


class WrittenBox(NamedTuple):
    where: str
    """The file and the place in it, for messages."""
    corners: Box
    class_index: int
    is_crowd: bool = False
    is_difficult: bool = False


class WrittenImage(NamedTuple):
    file: Path
    where: str
    size: ImageSize | None
    """What the annotation says that the image's size is."""
    boxes: Sequence[WrittenBox]


def is_set(flag: object) -> bool:
    """Reads a flag of an annotation, such as `iscrowd` or `difficult`."""
    return str(flag).strip().casefold() in ("1", "1.0", "true", "yes")


def upright_box(corners: Box, rotation: Any, where: str) -> Box:
    """Returns the upright box around one that is turned about its centre by `rotation` degrees, as CVAT writes it."""
    try:
        angle = math.radians(float(rotation or 0))
        cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{where}: `rotation` is {quoted(rotation)}; give the angle in degrees.") from None
    x0, y0, x1, y1 = corners
    width, height = x1 - x0, y1 - y0
    if not angle or min(width, height) < 0:  # a negative size must stay, to get its error
        return corners
    wider, higher = (width * cosine + height * sine - width) / 2, (width * sine + height * cosine - height) / 2
    return x0 - wider, y0 - higher, x1 + wider, y1 + higher


def true_boxes(images: Sequence[WrittenImage]) -> list[TrueBoxes]:
    """Clips a box that reaches beyond its image and drops one without area, with a warning that names them.

    Raises:
        UsageError: A box lies wholly outside its image or ends before it starts, or an image is of another size.
    """
    written = [box for image in images for box in image.boxes]
    if written and all(max(box.corners) <= _LARGEST_FRACTION for box in written):
        raise UsageError(f"{written[0].where}: this box and all others are fractions of their images; give pixels.")
    labels, clipped, empty = [], [], []
    for image in images:
        size = _size_of(image)
        corners = np.array([box.corners for box in image.boxes], np.float64).reshape(-1, 4)
        inside = corners if size is None else corners.clip(0, size[::-1] * 2)
        areas_inside = areas(inside)
        for box, own, area, area_inside in zip(image.boxes, inside, areas(corners), areas_inside, strict=True):
            x0, y0, x1, y1 = box.corners
            if not (np.isfinite(box.corners).all() and x0 <= x1 and y0 <= y1):
                raise UsageError(f"{box.where}: this box of {image.file.name} has a negative size; correct it.")
            if not area:
                empty.append(f"{box.where} ({image.file.name})")
            elif size and not area_inside:
                raise UsageError(
                    f"{box.where}: the box from {x0:g}, {y0:g} to {x1:g}, {y1:g} lies outside {image.file.name}, "
                    f"which is {size[1]} wide and {size[0]} high; correct it or remove it."
                )
            elif np.abs(own - box.corners).max() > _SLACK_PIXELS:
                clipped.append(f"{box.where} ({image.file.name})")
        kept = [box for box, area in zip(image.boxes, areas_inside, strict=True) if area]
        labels.append(
            TrueBoxes(
                corners=inside[areas_inside > 0],
                classes=np.array([box.class_index for box in kept], np.int64),
                is_crowd=np.array([box.is_crowd for box in kept], np.bool_),
                is_ignored=np.array([box.is_crowd or box.is_difficult for box in kept], np.bool_),
            )
        )
    if clipped:
        log.warning("%d boxes reach outside their images, and were clipped: %s.", len(clipped), join_first(clipped, 3))
    if len(clipped) > _MAX_CLIPPED_BY_ACCIDENT * len(written):
        log.warning("Check how the boxes are written: COCO has x, y, width and height, and VOC two corners.")
    if empty:
        log.warning("%d boxes have no area, and were left out: %s.", len(empty), join_first(empty, 3))
    return labels


def _size_of(image: WrittenImage) -> ImageSize | None:
    real = upright_size_of(image.file)
    if real and image.size and real != image.size:
        cause = "annotate the image as a viewer shows it" if real == image.size[::-1] else "scale the boxes with it"
        raise UsageError(
            f"{image.where} is for an image {image.size[1]} wide and {image.size[0]} high, but {image.file} is "
            f"{real[1]} wide and {real[0]} high when upright; {cause}, and correct the size."
        )
    return real or image.size
