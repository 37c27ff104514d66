"""What calibration, training and repair may ask about a module's outputs. It is the torch side of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from deploykit.core.outputs import Outputs

Tensors: TypeAlias = dict[str, Tensor]
"""Named outputs that gradients can flow through. The first axis of each is the batch."""

GraphOutputs: TypeAlias = Tensor | tuple[Tensor, ...]
"""Outputs as a traced graph returns them: by position, and as a bare tensor if there is only one."""


class Objective(ABC):
    output_names: tuple[str, ...]

    @abstractmethod
    def outputs_of(self, returned: object) -> GraphOutputs:
        """Picks the task's outputs out of whatever the user's module returns. Raises ModelError if they do not fit."""

    @abstractmethod
    def distance(self, student: Tensors, teacher: Tensors, temperature: float = 1) -> Tensor:
        """For each input, how far the student's answer is from the teacher's. Zero where they are equal."""

    @abstractmethod
    def supervised_loss(self, outputs: Tensors, labels: Tensor, smoothing: float = 0) -> Tensor:
        """For each input, how far the answer is from its label."""

    @abstractmethod
    def margin(self, outputs: Tensors) -> Tensor:
        """How far the outputs are from giving another answer, summed over the batch.

        Its gradient tells the quantizer which rounding errors matter.
        """

    def named(self, outputs: GraphOutputs) -> Tensors:
        tensors = (outputs,) if isinstance(outputs, Tensor) else outputs
        return dict(zip(self.output_names, tensors, strict=True))


def as_arrays(tensors: Tensors) -> Outputs:
    """The outputs in the form that a task takes."""
    return {name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()}


def concatenated_tensors(batches: Sequence[Tensors]) -> Tensors:
    """Joins the outputs of several calls along the batch axis, on the CPU."""
    return {name: torch.cat([batch[name] for batch in batches]).cpu() for name in batches[0]}
