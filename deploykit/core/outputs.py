"""What a network gives: arrays by name. The task says what they mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from deploykit.core.schema import Spec

Outputs: TypeAlias = dict[str, NDArray[np.float32]]
"""The first axis of each array is the batch. They stand in the order of the graph's outputs."""

LOGITS = "logits"
"""The name of a classifier's one output."""

EMBEDDING = "embedding"

TaskName = Literal["classification", "binary", "multilabel", "embedding"]

Score = Literal["softmax", "sigmoid", "none"]
"""What turns a classifier's logits into the scores that users see."""


Activation = Literal["softmax", "sigmoid"]


@dataclass(frozen=True)
class Meaning:
    """What a network's output stands for. A task and its objective are both made from this."""

    task: TaskName
    width: int
    """How many values the network gives for each input."""
    score: Score = "softmax"
    inside: Activation | None = None
    """The function that the network itself ends in, if its outputs are already probabilities."""
    threshold: float | None = None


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
    """The outputs of a part of the batch."""
    return {name: values[start:stop] for name, values in outputs.items()}


def finite_rows(outputs: Outputs) -> NDArray[np.bool_]:
    """For each row of the batch, whether all of its outputs are free of NaN and infinity."""
    each_output = [np.isfinite(values).reshape(len(values), -1).all(axis=1) for values in outputs.values()]
    return np.asarray(np.logical_and.reduce(each_output))
