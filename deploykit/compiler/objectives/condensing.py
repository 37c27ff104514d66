"""Computes the small outputs that `common/tasks/condensed.py` reads, as the last step of a graph for a GPU.

Every shape is fixed, so that a run can be a CUDA graph.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from deploykit.common.core.outputs import Meaning, OutputSpec
from deploykit.common.tasks.condensed import OF_A_DETECTOR, OF_A_SEGMENTER

_BEST_CANDIDATES = 500
_BORDER_LENGTH = 32  # there is room for this many times the grid's height and width
_GROUPS = 61  # the cells are dealt out to these in turn; a prime, so that each gets its share of a straight border
_LARGEST_TOP_K = 3840  # TensorRT's limit


class Condensing(nn.Module):
    """Takes a network's float32 outputs. `outputs` describes what it returns, and is empty if that would not pay."""

    def __init__(self, meaning: Meaning) -> None:
        super().__init__()
        self.meaning = meaning
        shapes: dict[str, tuple[int, ...]] = {}
        if meaning.task == "detection" and meaning.locations[0] > 4 * _BEST_CANDIDATES:
            sizes = [(1,), (_BEST_CANDIDATES, meaning.width), (_BEST_CANDIDATES, 4)]
            shapes = dict(zip(OF_A_DETECTOR, sizes, strict=True))
        elif meaning.task == "segmentation" and meaning.width > 2:  # two classes are small, and may have a threshold
            rows, columns = meaning.locations
            self.room = min(_BORDER_LENGTH * (rows + columns) // _GROUPS, _LARGEST_TOP_K)
            cells = self.room * _GROUPS
            if 2 * cells <= rows * columns < 2**24:  # float32 holds each cell's number
                shapes = dict(
                    zip(OF_A_SEGMENTER, [(1,), (rows, columns), (cells,), (cells, meaning.width)], strict=True)
                )
        self.outputs = tuple(OutputSpec(name=name, shape=shape) for name, shape in shapes.items())

    def forward(self, *whole: Tensor) -> tuple[Tensor, ...]:
        left_out, *kept = self._best_candidates(*whole) if self.meaning.task == "detection" else self._borders(*whole)
        total = torch.stack([each.flatten(1).sum(dim=1, keepdim=True) for each in whole]).sum(dim=0)
        return torch.where(total.abs() < torch.finfo(torch.float32).max, left_out, 1.0), *kept

    def _best_candidates(self, logits: Tensor, boxes: Tensor) -> tuple[Tensor, ...]:
        meaning = self.meaning
        values = logits.softmax(dim=2) if meaning.score == "softmax" else logits
        first = 1 if meaning.background == "first" else 0
        best, rows = values[..., first : meaning.class_count].amax(dim=2).topk(_BEST_CANDIDATES, dim=1)
        weakest = best[:, -1:].sigmoid() if meaning.score == "sigmoid" else best[:, -1:]
        # They go back into their own order, which decides between equal scores.
        rows = rows.float().topk(_BEST_CANDIDATES, dim=1, largest=False).values.long().unsqueeze(2)
        return weakest, *(each.gather(1, rows.expand(-1, -1, each.shape[2])) for each in (logits, boxes))

    def _borders(self, logits: Tensor) -> tuple[Tensor, ...]:
        _, classes, rows, columns = logits.shape
        winners = logits.argmax(dim=1, keepdim=True).float()
        spread = functional.max_pool2d(winners, 3, 1, 1) + functional.max_pool2d(-winners, 3, 1, 1)
        groups = functional.pad(spread.flatten(1), (0, -rows * columns % _GROUPS)).unflatten(1, (-1, _GROUPS))
        spreads, places = groups.topk(self.room, dim=1)
        cells = torch.where(spreads > 0, places.float() * _GROUPS + torch.arange(float(_GROUPS)), -1.0).flatten(1)
        kept = logits.flatten(2).gather(2, cells.clamp(min=0).long().unsqueeze(1).expand(-1, classes, -1))
        return spreads[:, -1].amax(dim=1, keepdim=True), winners.squeeze(1), cells, kept.transpose(1, 2).contiguous()
