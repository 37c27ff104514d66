"""How a picture becomes a network's input: the geometry of resize and crop, and the normalisation."""

import math
from itertools import product
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, PositiveInt, model_validator

from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.core.schema import Positive, Spec

Alpha = Literal["white", "black", "drop"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box"]
Level = Annotated[int, Field(ge=0, le=255)]
Overlap = Annotated[float, Field(ge=0, le=0.75)]
PadAt = Literal["centre", "corner"]
SizeRounding = Literal["floor", "nearest", "nearest_by_ratio", "nearest_by_scale", "floor_by_scale"]

_NETWORK_STRIDE = 32  # of most networks. Tiles that lie a multiple of it apart give the same values where they overlap.


class Window(NamedTuple):
    """An image's size after the resize, and where the crop starts in it. A negative start lies in the border."""

    height: int
    width: int
    top: int
    left: int


class Tiling(Spec):
    """How an image that is larger than the network's input is cut into tiles of that size, in place of a resize."""

    overlap: Overlap = 0.25
    """The least fraction of a tile's side that it shares with its neighbour."""
    pyramid: bool = False
    """Whether the image is also seen at a half, a quarter and so on, for objects that are larger than a tile."""

    def windows(self, height: int, width: int, spec: InputSpec) -> list[Window]:
        """Returns the tiles row by row, and those at the full size first. An image that fits in one has none."""
        windows: list[Window] = []
        while height > spec.height or width > spec.width:
            corners = product(self._starts(height, spec.height), self._starts(width, spec.width))
            windows += [Window(height, width, top, left) for top, left in corners]
            if not self.pyramid:
                break
            height, width = math.ceil(height / 2), math.ceil(width / 2)
        return windows

    def _starts(self, length: int, side: int) -> list[int]:
        step = max(1, int(side * (1 - self.overlap)))
        if step > _NETWORK_STRIDE:
            step -= step % _NETWORK_STRIDE
        last = max(0, length - side)
        return [*range(0, last, step), last]


class Preprocessing(Spec):
    """Resize, centre crop to the input size, then `(pixels / 255 - mean) / std`."""

    resize: tuple[PositiveInt, PositiveInt]
    """Height and width: the least that the image must cover or, without `keep_ratio`, its exact new size."""
    keep_ratio: bool = True
    interpolation: Interpolation
    antialias: bool = True
    reduced_decoding: bool = False
    """Whether a JPEG of any size may be decoded at about the size of the resize. Otherwise only large ones shrink."""
    # Libraries round differently, and half a pixel of shift changes answers. The defaults are torchvision's.
    size_rounding: SizeRounding = "floor"
    """The last three divide first, as Pillow's `ImageOps.pad`, albumentations and YOLOX do, which can tip a pixel."""
    offset_rounding: Literal["floor", "nearest"] = "nearest"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    """The order that the network was trained on, which is also the order of `mean` and `std`."""
    mean: tuple[FiniteFloat, ...]
    std: tuple[Positive, ...]
    alpha: Alpha = "white"
    """What shows behind transparent parts. `drop` shows the colours stored there, as Pillow's `convert` does.

    An export always sets it. The default is what a stored file without this field means.
    """
    border: tuple[Level, ...] | None = None
    """An RGB colour. With one, the image fits inside `resize` and does not cover it, and the rest has this colour."""
    border_rounding: Literal["floor", "nearest"] = "floor"
    """How half of the border is rounded, to give its width at the top or the left."""
    pad_at: PadAt = "centre"
    """Where an image with a border lies. In the top left `corner`, the border is at the right and the bottom."""
    inner_size: tuple[PositiveInt, PositiveInt] | None = None
    """The height and width to which the graph itself then resizes, as a torchvision detector does. Usually None."""
    tiling: Tiling | None = None

    @model_validator(mode="after")
    def _same_length(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError(f"mean has {len(self.mean)} values and std has {len(self.std)}")
        return self

    @property
    def mean_colour(self) -> list[int]:
        """The RGB colour that normalises to zero."""
        mean = self.mean[::-1] if self.channel_order == "bgr" else self.mean
        return [min(255, max(0, round(255 * value))) for value in mean]

    def without_tiles(self) -> Self:
        return self.model_copy(update={"tiling": None})

    def window(self, height: int, width: int, spec: InputSpec, place: float = 0.5) -> Window:
        """Works out the resize and crop of an upright image. Every front end takes its geometry from here.

        `place` moves the crop from the start (0) to the end (1) of the side that has more to spare.
        """
        new_height, new_width = self._resized_size(height, width)
        spare_rows = new_height - spec.height
        spare_columns = new_width - spec.width
        down, across = (place, 0.5) if spare_rows > spare_columns else (0.5, place)
        return Window(new_height, new_width, self._offset(spare_rows, down), self._offset(spare_columns, across))

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        new_height, new_width = self.resize
        if not self.keep_ratio:
            return new_height, new_width
        is_wider = new_height * width >= new_width * height
        # To cover `resize`, a wider image must match its height. To fit inside a border, a taller image must.
        matches_height = is_wider if self.border is None else not is_wider
        new, old = (new_height, height) if matches_height else (new_width, width)
        return max(1, self._scaled(height, new, old)), max(1, self._scaled(width, new, old))

    def _scaled(self, side: int, new: int, old: int) -> int:
        """Returns the new length of one side, when a side goes from `old` to `new`."""
        if self.size_rounding == "nearest_by_ratio":
            return round(side / old * new)
        if self.size_rounding == "nearest_by_scale":
            return round(side * (new / old))
        if self.size_rounding == "floor_by_scale":
            return int(side * (new / old))
        if self.size_rounding == "nearest":
            return round(new * side / old)
        return int(new * side / old)

    def _offset(self, spare: int, place: float) -> int:
        if spare < 0 and self.pad_at == "corner":
            return 0
        if spare < 0:
            border = -spare
            return -(border // 2) if self.border_rounding == "floor" else -round(border / 2)
        if self.offset_rounding == "floor":
            return int(spare * place)
        return round(spare * place)

    def normalise(self, pixels: Pixels) -> NDArray[np.float32]:
        """Turns RGB uint8 pixels into the float batch that the bare network takes, with the channels second."""
        ordered = pixels[..., ::-1] if self.channel_order == "bgr" else pixels
        scaled = (ordered / np.float32(255) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return np.ascontiguousarray(np.moveaxis(scaled, -1, 1), dtype=np.float32)
