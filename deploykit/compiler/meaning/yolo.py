"""Recognises which of the YOLO layouts a detector's one tensor has, by its shape and its values."""

from collections.abc import Callable, Iterable
from typing import NoReturn, get_args

import torch
from torch import Tensor

from deploykit.common.core.outputs import BoxLayout
from deploykit.compiler.meaning.task import are_probabilities, with_shapes
from deploykit.compiler.objectives.box_layouts import YoloHead, strides_by_cell_count
from deploykit.compiler.objectives.heads import HeadPath
from deploykit.compiler.sources.ultralytics import unsupported_head
from deploykit.errors import ModelError, UsageError
from deploykit.spelling import flag

LARGEST_FRACTION = 2  # a box may reach beyond the input
_CORRELATED = 0.5
_ANCHORS_OF_A_CELL = (1, 3)
_VALUES_BEFORE_CLASSES = {"yolov5": 5, "yolov8": 4, "yolox": 5}
_USUAL_NMS = {"yolov5": 0.45, "yolov8": 0.7, "yolox": 0.65, "rows": 0.7}
_EXAMPLE = """\
import deploykit, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = {model}

    def forward(self, images):
        rows = self.model(images){to_rows}  # (batch, candidates, values); decode them in the next line
        return {{"boxes": rows[..., :4], "scores": rows[..., 4:]}}"""


def has_a_row_for_each_anchor(tensor: Tensor, size: tuple[int, int]) -> bool:
    counts = {cells * anchors for cells in strides_by_cell_count(size) for anchors in _ANCHORS_OF_A_CELL}
    return not counts.isdisjoint(tensor.shape[1:])


def usual_nms(head: YoloHead, tensor: Tensor) -> float | None:
    """Returns the IoU with which a layout's authors suppress duplicates. Rows that the head has picked need none."""
    are_picked = head.layout == "rows" and not has_a_row_for_each_anchor(tensor, head.size)
    return None if are_picked else _USUAL_NMS[head.layout]


def move_as_corners(boxes: Tensor) -> bool:
    """Tells whether the third value follows the first across the image, as a corner does and a width does not."""
    are_ordered = (boxes[..., 2:] >= boxes[..., :2]).all()
    return bool(are_ordered and torch.corrcoef(boxes[..., ::2].flatten(0, 1).T)[0, 1] > _CORRELATED)


def read_head(
    tensor: Tensor, size: tuple[int, int], stated: BoxLayout | None, class_count: Callable[[int | None], int | None]
) -> YoloHead | None:
    """Finds the layout of a tensor of three axes. Returns None if it has none of them.

    `class_count` is told the number of classes that would fit, and returns the number of names, if there are any.
    Raises UsageError if the `stated` layout does not fit, or nothing decides between two.
    """
    cells, is_dense = strides_by_cell_count(size), has_a_row_for_each_anchor(tensor, size)
    fitting = [head for layout in get_args(BoxLayout) if (head := _read_as(layout, tensor, size))]
    if stated:
        fitting = [head for head in fitting if head.layout == stated]
        if not fitting:
            shape = f"(N, {tensor.shape[1]}, {tensor.shape[2]})"
            remedy = f"check {flag('input_size')}, or leave it out"
            raise UsageError(f"The shape {shape} or the values do not fit {flag('box_layout', stated)}; {remedy}.")
    elif any(head.layout == "rows" for head in fitting) and not (is_dense and (tensor[..., 5] == 1).all()):
        fitting = fitting[-1:]  # but a column of ones may be the probability of an only class
    else:
        named = [head for head in fitting if head.class_count and class_count(head.class_count) == head.class_count]
        if not named and not is_dense:
            return None
        has_anchors = cells.keys().isdisjoint(tensor.shape[1:])  # several for each cell, which only `yolov5` has
        fitting = named or [head for head in fitting if head.layout == "yolov5" or not has_anchors]
        if len(fitting) > 1 or (fitting and _may_be_fractions(fitting[0].rows_of(tensor))):
            choices = " or ".join(flag("box_layout", head.layout) for head in fitting)
            raise UsageError(f"The values do not show how the model's boxes are laid out; give {choices}.")
    if fitting and fitting[0].layout == "rows":
        if (count := class_count(None)) is None:
            remedy = f"give {flag('labels', like='FILE')} or {flag('num_classes')}"
            raise UsageError(f"The model gives the number of each box's class, but not how many there are; {remedy}.")
        if tensor[..., 5].max() >= count:
            raise UsageError(f"The model gives boxes of class {tensor[..., 5].max():.0f}, but has {count} labels.")
        return YoloHead("rows", size, count)
    return next(iter(fitting), None)


def _read_as(layout: BoxLayout, tensor: Tensor, size: tuple[int, int]) -> YoloHead | None:
    """Returns the head if the shape and the values allow this layout."""
    if layout == "rows":
        is_rows = tensor.shape[2] == 6 and are_probabilities(tensor[..., 4]) and not (tensor[..., 5] % 1).any()
        return YoloHead(layout, size, 0) if is_rows else None
    orientations = [False]
    if layout == "yolov8":  # some exporters turn it over; the candidates are likelier the longer axis
        orientations = sorted((False, True), reverse=tensor.shape[2] > tensor.shape[1])
    for has_columns in orientations:
        rows = tensor.transpose(1, 2) if has_columns else tensor
        count = rows.shape[2] - _VALUES_BEFORE_CLASSES[layout]
        if count > 0 and are_probabilities(rows[..., 4:]) and _are_boxes_of(layout, rows, size):
            return YoloHead(layout, size, count, has_columns)
    return None


def _are_boxes_of(layout: BoxLayout, rows: Tensor, size: tuple[int, int]) -> bool:
    is_in_pixels = bool(rows[..., :2].median() > LARGEST_FRACTION)
    if layout == "yolox":
        return rows.shape[1] in strides_by_cell_count(size) and not is_in_pixels
    return is_in_pixels or _may_be_fractions(rows)


def _may_be_fractions(rows: Tensor) -> bool:
    """Tells whether the boxes could be fractions of the input. They could then also be sigmoids yet to be decoded."""
    return bool(((rows[..., :4] >= 0) & (rows[..., :4] <= 1)).float().mean() > 0.9)


def refuse_more_than_boxes(tensor: Tensor, others: Iterable[Tensor]) -> None:
    """Raises ModelError for a YOLO head whose candidates also hold a mask's coefficients, or keypoints."""
    rows = tensor.transpose(1, 2) if tensor.shape[2] > tensor.shape[1] else tensor
    is_decoded = rows.shape[2] > 6 and rows[..., :2].median() > LARGEST_FRACTION
    if not is_decoded or are_probabilities(rows[..., 6:]):
        return
    if any(other.ndim == 4 for other in others) and rows[..., -1].abs().median() < LARGEST_FRACTION:
        raise unsupported_head("instance masks")
    if rows[..., -2].median() > LARGEST_FRACTION:  # the last keypoint's y, or its x if none has a visibility
        raise unsupported_head("poses")


def refuse_unknown_head(outputs: dict[HeadPath, Tensor], name: str) -> NoReturn:
    """Raises a ModelError that shows how to wrap the model of this name, which is an ONNX file or a module."""
    model = f"deploykit.load_graph({name!r})" if name.lower().endswith(".onnx") else "YourModel()"
    first, returns = next(iter(outputs.values()), None), with_shapes(outputs) or "no tensor"
    to_rows = ".flatten(2).transpose(1, 2)" if first is not None and first.ndim == 4 else ""
    error = ModelError(
        f"The model's output, {returns}, is no head that deploykit knows. A detector must give boxes of shape "
        "(batch, candidates, 4) and scores of shape (batch, candidates, classes), from before non-maximum suppression. "
        "Decode them as the model's own inference code does, in a file net.py like this one, and export net.py:Net."
    )
    error.example = "\n\n" + _EXAMPLE.format(model=model, to_rows=to_rows)
    raise error
