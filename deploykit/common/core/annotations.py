"""The labels that say where things are in an image. Both kinds are in pixels of the upright image."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.geometry import Corners

ClassMap: TypeAlias = NDArray[np.int16]
"""The class index of each pixel, or VOID."""

VOID = -1
"""A pixel that has no class: nobody labelled it, or the network did not see it."""


@dataclass(frozen=True, eq=False)
class TrueBoxes:
    """The objects in one image."""

    corners: Corners
    classes: NDArray[np.int64]
    is_crowd: NDArray[np.bool_]
    """A crowd is one box around many objects, and any number of detections may lie inside it."""
    is_ignored: NDArray[np.bool_]
    """Crowds and VOC's difficult objects. To find one is no gain, and to miss one no loss."""

    @classmethod
    def of(cls, corners: Corners, classes: NDArray[np.int64]) -> Self:
        """Makes objects that all count."""
        none = np.zeros(len(classes), np.bool_)
        return cls(corners, classes, none, none)


class TrueMask(ABC):
    """The class of each pixel of one image. A dataset's masks do not all fit in memory, so each is read on use."""

    @abstractmethod
    def read(self) -> ClassMap:
        """Reads the mask. Raises UsageError if it is damaged, or holds a value that is no class."""

    def read_renumbered(self) -> ClassMap | None:
        """Reads it as if the classes counted from 1 in place of 0, or the reverse. None if that is ruled out."""
        return None
