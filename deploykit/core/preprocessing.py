"""How a picture becomes a network's input: the geometry of resize and crop, and the normalisation."""

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, PositiveInt, model_validator

from deploykit.core.inputs import InputSpec, Pixels
from deploykit.core.schema import Positive, Spec

Alpha = Literal["white", "black", "drop"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box"]
Level = Annotated[int, Field(ge=0, le=255)]


class Window(NamedTuple):
    """An image's size after the resize, and where the crop starts in it. A negative start lies in the border."""

    height: int
    width: int
    top: int
    left: int


class Preprocessing(Spec):
    """Resize, centre crop to the input size, then `(pixels / 255 - mean) / std`."""

    resize: tuple[PositiveInt, PositiveInt]
    """Height and width: the least that the image must cover or, without `keep_ratio`, its exact new size."""
    keep_ratio: bool = True
    interpolation: Interpolation
    antialias: bool = True
    # Libraries round differently, and half a pixel of shift changes answers. The defaults are torchvision's.
    size_rounding: Literal["floor", "nearest"] = "floor"
    offset_rounding: Literal["floor", "nearest"] = "nearest"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    """The order that the network was trained on, which is also the order of `mean` and `std`."""
    mean: tuple[FiniteFloat, ...]
    std: tuple[Positive, ...]
    alpha: Alpha = "white"
    """What shows behind transparent parts. `drop` shows the colours stored there, as Pillow's `convert` does."""
    border: tuple[Level, ...] | None = None
    """An RGB colour. With one, the image fits inside `resize` and does not cover it, and the rest has this colour."""

    @model_validator(mode="after")
    def _same_length(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError(f"mean has {len(self.mean)} values and std has {len(self.std)}")
        return self

    def window(self, height: int, width: int, spec: InputSpec, place: float = 0.5) -> Window:
        """The geometry for an upright image of this size. Every front end takes it from here.

        `place` moves the crop from the start (0) to the end (1) of the side that has more to spare.
        """
        new_height, new_width = self.resize
        if self.keep_ratio:
            to_size = int if self.size_rounding == "floor" else round
            is_wider = new_height * width >= new_width * height
            if is_wider == (self.border is None):
                new_width = max(1, to_size(new_height * width / height))
            else:
                new_height = max(1, to_size(new_width * height / width))
        spare_rows, spare_columns = new_height - spec.height, new_width - spec.width
        down, across = (place, 0.5) if spare_rows > spare_columns else (0.5, place)
        return Window(new_height, new_width, self._offset(spare_rows, down), self._offset(spare_columns, across))

    def _offset(self, spare: int, place: float) -> int:
        if spare < 0:
            return -(-spare // 2)  # the odd pixel of a border goes to its far side
        return int(spare * place) if self.offset_rounding == "floor" else round(spare * place)

    def normalise(self, pixels: Pixels) -> NDArray[np.float32]:
        """RGB uint8 pixels as the float batch that the bare network takes, with the channels second."""
        ordered = pixels[..., ::-1] if self.channel_order == "bgr" else pixels
        scaled = (ordered / np.float32(255) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return np.ascontiguousarray(np.moveaxis(scaled, -1, 1), dtype=np.float32)
