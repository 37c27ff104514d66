"""What a network gives: arrays by name. The task says what they mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from deploykit.common.core.candidates import MOST_QUERIES, comparable_candidates
from deploykit.common.core.schema import Spec

Outputs: TypeAlias = dict[str, NDArray[np.float32]]
"""The first axis of each array is the batch. They stand in the order of the graph's outputs."""

LOGITS = "logits"
"""The name of a classifier's one output."""

EMBEDDING = "embedding"

NOVELTY = "novelty"
"""A cheap variant's last output: how unlike the data that it was made for the input is."""
BOXES = "boxes"
"""A detector's second output: x0, y0, x1 and y1 of each candidate, as fractions of the input's width and height."""

BoxFormat = Literal["xyxy", "cxcywh", "xywh"]
"""How a module writes a box: two corners, the centre and the size, or the top left corner and the size."""

BoxLayout = Literal["yolov5", "yolov8", "yolox", "rows"]
"""How a head packs its boxes and scores into one tensor."""

Background = Literal["first", "last", "none"]
"""Which of a detector's scores stands for "no object"."""

Score = Literal["softmax", "sigmoid", "none"]
"""What turns a classifier's logits into the scores that users see."""


Activation = Literal["softmax", "sigmoid"]


@dataclass(frozen=True)
class Meaning:
    """What a network's output stands for. A task and its objective are both made from this."""

    task: str
    width: int
    """How many values the network gives for each input or, if it has `locations`, for each of those."""
    score: Score = "softmax"
    final_activation: Activation | None = None
    """The function that the network itself ends in, if its outputs are already probabilities."""
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    """From which score on a class counts as present. None stands for 0.5."""
    locations: tuple[PositiveInt, ...] = ()
    """The number of a detector's candidate boxes, or the rows and columns of a segmenter's logits."""
    background: Background = "none"
    nms: Annotated[float, Field(ge=0, le=1)] | None = None
    """The IoU above which the weaker of two boxes of one class is dropped. None if the detector needs no such step."""
    agnostic_nms: bool = False
    """Whether a box also suppresses those of other classes."""
    best_class_only: bool = False
    """Whether a box is shown for its best class alone, as YOLO does, although a sigmoid scores each class."""

    @property
    def locates(self) -> bool:
        """Whether the outputs say where things are."""
        return bool(self.locations)

    @property
    def class_count(self) -> int:
        """A background that comes first has a label of its own, so that classes keep the model's own numbers."""
        if self.task == "binary" or (self.task == "segmentation" and self.width == 1):
            return 2
        return self.width - 1 if self.background == "last" else self.width


class OutputSpec(Spec):
    """One float32 output of a graph."""

    name: str
    shape: tuple[PositiveInt, ...]
    """The shape of the output for one input, without the batch axis."""


def concatenated(batches: Sequence[Outputs]) -> Outputs:
    """Joins the outputs of several calls along the batch axis."""
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def rows_of(outputs: Outputs, start: int, stop: int) -> Outputs:
    """Returns the outputs of a part of the batch."""
    return {name: values[start:stop] for name, values in outputs.items()}


def finite_rows(outputs: Outputs) -> NDArray[np.bool_]:
    """Tells for each row of the batch whether all of its outputs are free of NaN and infinity."""
    each_output = [np.isfinite(values).reshape(len(values), -1).all(axis=1) for values in outputs.values()]
    return np.asarray(np.logical_and.reduce(each_output))


def relative_error(actual: Outputs, expected: Outputs) -> float:
    """Returns the norm of the difference, relative to the spread of the expected values. The worst output counts."""
    if any(actual[name].shape != each.shape or not np.isfinite(actual[name]).all() for name, each in expected.items()):
        return float("inf")
    if BOXES in expected and expected[BOXES].shape[1] <= MOST_QUERIES:
        actual, expected = comparable_candidates(actual, expected)
    return max(_relative_error_of_one(actual[name], values) for name, values in expected.items())


def _relative_error_of_one(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    wide = expected.astype(np.float64)
    # A single logit is itself the difference between two classes, so it spreads around 0.
    centre = wide.mean(axis=1, keepdims=True) if wide.shape[1] > 1 else 0
    spread = np.linalg.norm(wide - centre)
    floor = max(0.1 * np.linalg.norm(wide), 1e-12)  # for columns that barely differ
    return float(np.linalg.norm(actual - wide) / max(spread, floor))
