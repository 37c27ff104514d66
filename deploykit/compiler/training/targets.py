"""Turns labels into the tensor that an objective's supervised loss takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deploykit.common.core.annotations import VOID, ClassMap, TrueBoxes, TrueMask
from deploykit.common.core.geometry import Framing, areas

NO_OBJECTS = TrueBoxes.of(np.empty((0, 4)), np.empty(0, np.int64))


def label_tensor(labels: Sequence[Any], framings: Sequence[Framing] = ()) -> Tensor:
    """All are -1 if any input has no label. Boxes and masks are moved into the input by each one's framing."""
    if any(label is None for label in labels):
        return torch.full((len(labels),), -1)
    if isinstance(labels[0], TrueBoxes):
        return box_tensor([_box_rows(*pair) for pair in zip(labels, framings, strict=True)])
    if isinstance(labels[0], TrueMask):
        labels = [_mask_in_input(label.read(), framing) for label, framing in zip(labels, framings, strict=True)]
    return torch.from_numpy(np.array(labels, np.int64))


def box_tensor(rows: Sequence[Tensor]) -> Tensor:
    """Stacks each image's objects: x0, y0, x1 and y1 as fractions of the input, and the class. Rows of -1 fill up."""
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=-1)


def _box_rows(label: TrueBoxes, framing: Framing) -> Tensor:
    corners = framing.boxes_in_input(label.corners)
    counts = ~label.is_crowd & (areas(corners) > 0)
    return torch.tensor(np.column_stack([corners, label.classes])[counts], dtype=torch.float32)


def _mask_in_input(mask: ClassMap, framing: Framing) -> ClassMap:
    """Takes the nearest pixel. Padding is void."""
    bordered = np.pad(mask, 1, constant_values=VOID)
    rows, columns = (
        np.floor(centres).clip(-1, side).astype(np.intp) + 1
        for centres, side in zip(framing.centres_in_source(), mask.shape, strict=True)
    )
    return np.asarray(bordered[rows[:, None], columns])
