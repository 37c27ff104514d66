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

import numpy as np
import torch
from torch import Tensor

from deploykit.common.core.outputs import BoxLayout

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


def strides_by_cell_count(size: tuple[int, int]) -> dict[int, tuple[int, ...]]:
    """Maps the number of cells that the usual sets of levels have, at this height and width, to their strides."""
    return {sum(math.prod(_level(size, stride)) for stride in strides): strides for strides in _STRIDES}


def _level(size: tuple[int, int], stride: int) -> tuple[int, int]:
    return math.ceil(size[0] / stride), math.ceil(size[1] / stride)


@dataclass(frozen=True)
class YoloHead:
    layout: BoxLayout
    size: tuple[int, int]
    """The height and the width of the input."""
    class_count: int
    has_columns: bool = False
    """Whether the candidates lie along the last axis."""

    def scores_and_boxes(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each class's probability, and the boxes: as corners for `rows`, and else as a centre and a size."""
        rows = tensor.transpose(1, 2) if self.has_columns else tensor
        boxes = rows[..., :4]
        if self.layout == "yolov8":
            return rows[..., 4:], boxes
        if self.layout == "rows":
            is_its_class = (rows[..., 5:] - rows.new_tensor(range(self.class_count))).abs() < 0.5
            return rows[..., 4:5] * is_its_class, boxes
        if self.layout == "yolox":
            cells, strides = self._cells(rows)
            boxes = torch.cat([boxes[..., :2] + cells, boxes[..., 2:].exp()], dim=-1) * strides
        return rows[..., 4:5] * rows[..., 5:], boxes

    def _cells(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the column and the row of each candidate's cell, and its stride."""
        strides = strides_by_cell_count(self.size)[int(rows.shape[1])]
        cells = np.array([(x, y, stride) for stride in strides for y, x in np.ndindex(_level(self.size, stride))])
        return rows.new_tensor(cells[:, :2]), rows.new_tensor(cells[:, 2:])
