"""Splits the one tensor of a YOLO-like head into class scores and boxes.

| Layout | A candidate is |
|---|---|
| `yolov5` | a row of the centre, the size, an objectness and each class's probability |
| `yolov8` | a column of the centre, the size and each class's probability |
| `yolox` | a row as in `yolov5`, but with the centre as an offset from a cell and the size as a logarithm, in strides |
| `rows` | a row of two corners, a score and the number of a class |
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deploykit.common.core.outputs import BoxLayout

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


def strides_by_cell_count(size: tuple[int, int]) -> dict[int, tuple[int, ...]]:
    """Maps the number of cells that the usual sets of levels have, at this height and width, to their strides."""
    return {sum(math.prod(_level(size, stride)) for stride in strides): strides for strides in _STRIDES}


def _level(size: tuple[int, int], stride: int) -> tuple[int, int]:
    return math.ceil(size[0] / stride), math.ceil(size[1] / stride)


@cache  # every pass of calibration and training asks again
def _cells(size: tuple[int, int], count: int) -> NDArray[np.int64]:
    """Returns the column, the row and the stride of each of `count` cells."""
    strides = strides_by_cell_count(size)[count]
    return np.array([(x, y, stride) for stride in strides for y, x in np.ndindex(_level(size, stride))])


@dataclass(frozen=True)
class YoloHead:
    layout: BoxLayout
    size: tuple[int, int]
    """The height and the width of the input."""
    class_count: int
    has_columns: bool = False
    """Whether the candidates lie along the last axis."""

    def rows_of(self, tensor: Tensor) -> Tensor:
        """Returns the head's tensor with a row for each candidate."""
        return tensor.transpose(1, 2) if self.has_columns else tensor

    def scores_and_boxes(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each class's probability, and the boxes: as corners for `rows`, and else as a centre and a size."""
        rows = self.rows_of(tensor)
        boxes = rows[..., :4]
        if self.layout == "yolov8":
            return rows[..., 4:], boxes
        if self.layout == "rows":
            is_its_class = (rows[..., 5:] - rows.new_tensor(range(self.class_count))).abs() < 0.5
            return rows[..., 4:5] * is_its_class, boxes
        if self.layout == "yolox":
            table = _cells(self.size, int(rows.shape[1]))
            cells, strides = rows.new_tensor(table[:, :2]), rows.new_tensor(table[:, 2:])
            boxes = torch.cat([boxes[..., :2] + cells, boxes[..., 2:].exp()], dim=-1) * strides
        return rows[..., 4:5] * rows[..., 5:], boxes
