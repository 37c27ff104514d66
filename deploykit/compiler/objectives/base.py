"""What calibration, training and repair may ask about a module's outputs. It is the torch side of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from deploykit.common.core.outputs import Meaning, Outputs
from deploykit.compiler.objectives.heads import HeadPath, head_at

Tensors: TypeAlias = dict[str, Tensor]
"""Named outputs that gradients can flow through. The first axis of each is the batch."""

GraphOutputs: TypeAlias = Tensor | tuple[Tensor, ...]
"""Outputs as a traced graph returns them: by position, and as a bare tensor if there is only one."""


class Objective(ABC):
    output_names: tuple[str, ...]
    has_steady_distance = True
    """Whether `distance` on a few inputs tells more of the accuracy than the results on them do."""
    refused_settings: tuple[str, ...] = ()
    """The fields of a recipe's `train` section that `supervised_loss` cannot follow."""

    def __init__(self, meaning: Meaning, head: HeadPath = ()) -> None:
        self.meaning = meaning
        self.head = head

    def outputs_of(self, returned: object) -> GraphOutputs:
        """Picks the task's outputs out of whatever the user's module returns. Raises ModelError if they do not fit."""
        return head_at(returned, self.head)

    @abstractmethod
    def distance(self, student: Tensors, teacher: Tensors, temperature: float = 1) -> Tensor:
        """Measures, for each input, how far the student's answer is from the teacher's. Zero where they are equal."""

    def check_supervised(self) -> None:  # noqa: B027
        """Raises UsageError if this model has no `supervised_loss`."""

    @abstractmethod
    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        """Measures how far each input's answer is from its label. `class_weights` holds a factor for each class."""

    @abstractmethod
    def margin(self, outputs: Tensors) -> Tensor:
        """Measures how far the outputs are from giving another answer, summed over the batch.

        Its gradient tells the quantizer which rounding errors matter.
        """

    def to_linear(self, outputs: Tensors) -> Tensor:
        """Returns the outputs as the model's last linear layer gives them, which is what a new head is fitted to."""
        return outputs[self.output_names[0]]

    def from_linear(self, values: Tensor) -> GraphOutputs:
        """Undoes `to_linear`."""
        return values

    def named(self, outputs: GraphOutputs) -> Tensors:
        tensors = (outputs,) if isinstance(outputs, Tensor) else outputs
        return dict(zip(self.output_names, tensors, strict=True))

    @torch.no_grad()
    def run(self, network: Callable[[Tensor], GraphOutputs], batches: Iterable[Tensor]) -> Outputs:
        """Runs a network on each batch, and joins its outputs as arrays."""
        return as_arrays(concatenated_tensors([self.named(network(batch)) for batch in batches]))


def as_arrays(tensors: Tensors) -> Outputs:
    """Converts outputs to the form that a task takes."""
    return {name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()}


def concatenated_tensors(batches: Sequence[Tensors]) -> Tensors:
    """Joins the outputs of several calls along the batch axis, on the CPU."""
    return {name: torch.cat([batch[name] for batch in batches]).cpu() for name in batches[0]}


def random_signs(like: Tensor) -> Tensor:
    """Draws 1 and -1, alike at every call. A sum with them has, on average, the squared error of all its terms."""
    signs = torch.randint(2, like.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return signs.to(like.device, like.dtype)
