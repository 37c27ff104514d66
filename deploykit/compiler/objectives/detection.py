"""How a detector's outputs are read, and its losses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.common.core.candidates import MOST_QUERIES, matching_order
from deploykit.common.core.outputs import BOXES, LOGITS, BoxFormat, Meaning
from deploykit.compiler.objectives.base import GraphOutputs, Tensors, as_arrays, random_signs
from deploykit.compiler.objectives.box_layouts import YoloHead
from deploykit.compiler.objectives.classification import ClassificationObjective
from deploykit.compiler.objectives.heads import HeadPath, tensor_at
from deploykit.errors import UsageError
from deploykit.spelling import flag

DetectorLoss: TypeAlias = Callable[[Tensor, Tensor, list[dict[str, Tensor]]], Tensor]
"""Takes a batch's logits and boxes, and each image's `boxes` and `labels`. All boxes are fractions of the input."""

_SHIFT_AS_LOGIT = 10  # a side that moves by a tenth of its box counts like a change of 1 in a logit
_SMALLEST_SIDE = 0.02


@dataclass(eq=False)
class DetectionObjective(ClassificationObjective):
    """Each candidate box has a classifier's logits. `head` leads to those."""

    output_names = (LOGITS, BOXES)
    has_steady_distance = False  # it leaps when an object passes from one candidate to another, which changes no result
    refused_settings = ("label_smoothing", "class_weights")  # the loss is the detector's own

    meaning: Meaning
    head: HeadPath
    box_head: HeadPath
    box_format: BoxFormat
    whole: tuple[float, float]
    """The width and the height of the input, in the boxes' own unit."""
    loss: DetectorLoss | None
    yolo: YoloHead | None = None
    """How the tensor at `head` is split, if it holds both the scores and the boxes."""

    def outputs_of(self, returned: object) -> GraphOutputs:
        """Returns the logits, and the boxes as x0, y0, x1, y1, in fractions of the input."""
        logits, boxes = tensor_at(returned, self.head), tensor_at(returned, self.box_head)
        if self.yolo:
            logits, boxes = self.yolo.scores_and_boxes(logits)
        if logits.ndim != 3:  # one score for each candidate
            logits = logits.unsqueeze(2)
        if self.whole != (1, 1):
            boxes = boxes * boxes.new_tensor([1 / side for side in self.whole] * 2)
        if self.box_format == "xyxy":
            return logits, boxes
        place, size = boxes[..., :2], boxes[..., 2:]
        if self.box_format == "xywh":
            return logits, torch.cat([place, place + size], dim=-1)
        return logits, torch.cat([place - size / 2, place + size / 2], dim=-1)

    def at_size(self, height: int, width: int) -> "DetectionObjective":
        """Returns how the same detector is read at another input size."""
        whole = self.whole if self.whole == (1, 1) else (width, height)
        return replace(self, whole=whole, yolo=self.yolo and replace(self.yolo, size=(height, width)))

    def as_returned(self, outputs: Tensors) -> dict[HeadPath, Tensor]:
        """Returns the scores and the boxes in the module's own form, by their places in what it returns."""
        boxes = outputs[BOXES] * outputs[BOXES].new_tensor(self.whole * 2)
        if self.box_format != "xyxy":
            start, end = boxes[..., :2], boxes[..., 2:]
            boxes = torch.cat([start if self.box_format == "xywh" else (start + end) / 2, end - start], dim=-1)
        return {self.head: outputs[LOGITS], self.box_head: boxes}

    def distance(self, student: Tensors, teacher: Tensors, temperature: float = 1) -> Tensor:
        """Sums each candidate's divergence and the shift of its box, over the number of the teacher's objects."""
        student = _in_order_of(teacher, student)
        ours, theirs = ({LOGITS: each[LOGITS].flatten(0, 1)} for each in (student, teacher))
        divergence = super().distance(ours, theirs, temperature).view(len(teacher[LOGITS]), -1)
        chance = self._chance_of_object(teacher)
        shift = _in_logits(student[BOXES] - teacher[BOXES], teacher[BOXES])
        box_error = functional.smooth_l1_loss(shift, torch.zeros_like(shift), reduction="none").sum(dim=2)
        return (divergence + chance * box_error).sum(dim=1) / chance.sum(dim=1).clamp(min=1)

    def check_supervised(self) -> None:
        if self.loss is None:
            raise UsageError(
                "Only SSD and RetinaNet can learn from labelled boxes here; train this detector with its own code. "
                f"{flag('quant', 'pact')} needs no labels, as long as train.distill stays at 1."
            )

    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        """Returns the detector's own loss. `labels` has a box and a class for each object, and is padded with -1.

        The detector's own loss is one number for the batch, so every input gets that.
        """
        assert self.loss is not None
        objects = [rows[rows[:, 4] >= 0] for rows in labels]
        targets = [{"boxes": rows[:, :4], "labels": rows[:, 4].long()} for rows in objects]
        return self.loss(outputs[LOGITS], outputs[BOXES], targets).expand(len(labels))

    def margin(self, outputs: Tensors) -> Tensor:
        """Sums the scores, weighed by how unsure they are, and the boxes, weighed by the chance of an object."""
        logits, boxes = self.logits(outputs), outputs[BOXES]
        scores, chance = self.scores(outputs), self._chance_of_object(outputs)[..., None]
        of_scores = logits * random_signs(logits) * 2 * (scores * (1 - scores) * chance).sqrt()
        of_boxes = _in_logits(boxes, boxes) * random_signs(boxes) * chance
        return of_scores.sum() + of_boxes.sum()

    def scores(self, outputs: Tensors) -> Tensor:
        """Returns the probability of each class for each candidate, the background among them."""
        logits = self.logits(outputs).detach()
        return logits.softmax(dim=2) if self._activation == "softmax" else logits.sigmoid()

    def _chance_of_object(self, outputs: Tensors) -> Tensor:
        first = 1 if self.meaning.background == "first" else 0
        return self.scores(outputs)[..., first : self.meaning.class_count].amax(dim=2)


def _in_order_of(teacher: Tensors, student: Tensors) -> Tensors:
    """Reorders the student's candidates so that each stands where the teacher has it."""
    if teacher[BOXES].shape[1] > MOST_QUERIES:  # which spares a copy from the GPU
        return student
    order = torch.from_numpy(matching_order(as_arrays(student), as_arrays(teacher)))[..., None]
    return {name: each.take_along_dim(order.to(each.device), dim=1) for name, each in student.items()}


def _in_logits(shifts: Tensor, boxes: Tensor) -> Tensor:
    """Measures the shift of each side against the size of its box, since that is what IoU goes by."""
    sides = (boxes[..., 2:] - boxes[..., :2]).detach().clamp(min=_SMALLEST_SIDE)
    return _SHIFT_AS_LOGIT * shifts / sides.repeat(1, 1, 2)
