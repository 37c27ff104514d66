"""Where an image lies in a network's input. Boxes and masks cross between the two only through here."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing, Window

ImageSize: TypeAlias = tuple[int, int]
"""The height and width of an upright image, as a viewer shows it."""

Corners: TypeAlias = NDArray[np.float64]
"""One row for each box: x0, y0, x1, y1. A box that covers a whole image is 0, 0, width, height."""


class Framing(NamedTuple):
    """An upright source, and the resize, crop and padding that take it to the network's input."""

    source: ImageSize
    spec: InputSpec
    preprocessing: Preprocessing | None
    """None where the source is the input itself."""
    tile: Window | None = None
    """The part of the source that the input holds, in place of the preprocessing's resize and crop."""
    position: int = 0
    """How many inputs of the same source come before this one."""

    @classmethod
    def of_input(cls, spec: InputSpec) -> Self:
        return cls((spec.height, spec.width), spec, None)

    @classmethod
    def all_of(cls, source: ImageSize, spec: InputSpec, preprocessing: Preprocessing) -> list[Self]:
        """Returns one for each input that a source makes: its tiles, the whole of it, or both for a pyramid."""
        tiling = preprocessing.tiling
        tiles: list[Window | None] = [*tiling.windows(*source, spec)] if tiling else []
        if not tiles or (tiling and tiling.pyramid):
            tiles.append(None)
        return [cls(source, spec, preprocessing, tile, position) for position, tile in enumerate(tiles)]

    @property
    def window(self) -> Window:
        if self.tile:
            return self.tile
        if self.preprocessing is None:
            return Window(*self.source, top=0, left=0)
        return self.preprocessing.window(*self.source, self.spec)

    @property
    def shrinking(self) -> float:
        """How many pixels of the source make one of the input, along the side that shrinks more."""
        window = self.window
        return max(self.source[0] / window.height, self.source[1] / window.width)

    def boxes_in_source(self, fractions: Corners) -> Corners:
        """Turns fractions of the input into pixels of the source, and clips them to it, or to the tile."""
        scale, shift = self._scale_and_shift()
        fractions = fractions.clip(0, 1) if self.tile else fractions
        height, width = self.source
        return np.clip((fractions - shift) / scale, 0, (width, height, width, height))

    def boxes_in_input(self, pixels: Corners) -> Corners:
        """Turns pixels of the source into fractions of the input, and clips them to it."""
        scale, shift = self._scale_and_shift()
        return np.clip(pixels * scale + shift, 0, 1)

    def centres_in_input(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Returns the centre of each row and of each column of the source, as a fraction of the input.

        What the crop cuts off lies below 0 or above 1.
        """
        scale, shift = self._scale_and_shift()
        height, width = self.source
        return (np.arange(height) + 0.5) * scale[1] + shift[1], (np.arange(width) + 0.5) * scale[0] + shift[0]

    def centres_in_source(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Returns the centre of each row and column of the input, in pixels of the source. Padding lies outside it."""
        scale, shift = self._scale_and_shift()
        rows, columns = ((np.arange(side) + 0.5) / side for side in (self.spec.height, self.spec.width))
        return (rows - shift[1]) / scale[1], (columns - shift[0]) / scale[0]

    def _scale_and_shift(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Returns, for a box's four numbers, the terms of: fraction of the input = pixel * scale + shift."""
        window, spec = self.window, self.spec
        height, width = self.source
        scale = (window.width / width / spec.width, window.height / height / spec.height)
        shift = (-window.left / spec.width, -window.top / spec.height)
        return np.tile(scale, 2), np.tile(shift, 2)


def by_source(framings: Sequence[Framing]) -> list[Sequence[Framing]]:
    """Splits the framings of a video's rows into those of each frame."""
    starts = [row for row, framing in enumerate(framings) if framing.position == 0]
    return [framings[start:stop] for start, stop in pairwise([*starts, len(framings)])]


def areas(boxes: Corners) -> NDArray[np.float64]:
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


def intersections(first: Corners, second: Corners) -> NDArray[np.float64]:
    """Returns the area that each of the first boxes, in the rows, shares with each of the second."""
    starts = np.maximum(first[:, None, :2], second[None, :, :2])
    ends = np.minimum(first[:, None, 2:], second[None, :, 2:])
    sides = np.maximum(ends - starts, 0)
    return np.asarray(sides[..., 0] * sides[..., 1])


def ious(first: Corners, second: Corners) -> NDArray[np.float64]:
    """Returns the intersection over union of each of the first boxes, in the rows, with each of the second."""
    shared = intersections(first, second)
    return np.asarray(shared / np.maximum(areas(first)[:, None] + areas(second) - shared, 1e-12))
