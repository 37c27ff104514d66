"""What a network takes, in host memory or on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from deploykit.common.core.schema import Spec

Pixels: TypeAlias = NDArray[np.uint8]
ClipAxes = Literal["cthw", "tchw"]
Layout = Literal["uint8_nhwc", "float_nchw"]
INPUT_NAME = "pixels"


class InputSpec(Spec):
    """The one input of a bundle's graphs. Its first axis is the batch, and is dynamic."""

    height: PositiveInt
    width: PositiveInt
    channels: Literal[1, 3] = 3
    frames: PositiveInt | None = None
    """For a model that sees motion, the length of its clips."""
    layout: Layout = "uint8_nhwc"
    max_batch: PositiveInt = 32

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return (self.height, self.width, self.channels)

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        """The shape of one image or clip as a front end delivers it."""
        return (self.frames, *self.frame_shape) if self.frames else self.frame_shape

    @property
    def normalised_shape(self) -> tuple[int, ...]:
        """The shape of one image or clip after normalisation, with the channels first."""
        return (self.channels, *self.pixel_shape[:-1])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image or clip as the graphs take it."""
        return self.pixel_shape if self.layout == "uint8_nhwc" else self.normalised_shape

    @property
    def dtype(self) -> str:
        return "uint8" if self.layout == "uint8_nhwc" else "float32"


@dataclass(frozen=True)
class DevicePixels:
    """A contiguous uint8 NHWC batch that a front end has finished writing to GPU memory, for an engine to read."""

    pointer: int
    shape: tuple[int, ...]
    to_host: Callable[[], Pixels]
    """Copies the batch to host memory. The function also keeps the memory's owner alive."""

    dtype = np.dtype(np.uint8)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DevicePixels":
        start, stop, _ = rows.indices(len(self))
        pointer = self.pointer + start * prod(self.shape[1:])
        shape = (stop - start, *self.shape[1:])
        return replace(self, pointer=pointer, shape=shape, to_host=lambda: self.to_host()[rows])

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"data": (self.pointer, False), "shape": self.shape, "typestr": "|u1", "strides": None, "version": 2}


InputBatch: TypeAlias = NDArray[Any] | DevicePixels


def on_host(batch: InputBatch) -> NDArray[Any]:
    return batch.to_host() if isinstance(batch, DevicePixels) else batch
