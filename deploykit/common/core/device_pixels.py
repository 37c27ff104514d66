"""Pixels that a front end left in GPU memory, for an engine to read there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.inputs import Pixels


@dataclass(frozen=True)
class DevicePixels:
    """A contiguous uint8 NHWC batch whose writing has finished."""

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
