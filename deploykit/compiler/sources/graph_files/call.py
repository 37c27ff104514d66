"""What an operator is given, and how it works on a batch although the graph describes one input.

Every shape is that of a single input, as ONNX Runtime reports it. A value of shape (a, b, c) is held *stacked*, as a
tensor of (batch * a, b, c). That is the usual batch wherever `a` is 1, and a reshape never mixes two inputs. An
operator that works along the first axis takes the value *apart*, as (batch, a, b, c). Axes count from the end, so the
same code suits both forms. An operator may return either, since its result is reshaped.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """One run of a node. Its inputs are found by their position."""

    attributes: Mapping[str, Any]
    shapes: Mapping[int, Shape]
    """Of each input that is given."""
    output_shapes: Sequence[Shape]
    varying: Mapping[int, Tensor]
    """The inputs that depend on the image, stacked."""
    weights: Mapping[int, Tensor]
    """The constant inputs that are floats."""
    arrays: Mapping[int, NDArray[Any]]
    """The constant inputs that are small, are no floats, or follow from the size of the image."""
    images: Tensor
    """The graph's input, which shows the size of the batch and the device."""

    @property
    def shape(self) -> Shape:
        """The shape of the first output."""
        return self.output_shapes[0]

    def __getitem__(self, at: int) -> Tensor:
        """Returns an input: stacked if it varies, and otherwise as it is."""
        if at in self.varying:
            return self.varying[at]
        if at in self.weights:
            return self.weights[at]
        constant = torch.tensor(self.arrays[at], device=self.images.device)
        return constant.type_as(self.images) if constant.is_floating_point() else constant

    def optional(self, at: int) -> Tensor | None:
        return self[at] if at in self.shapes else None

    def known(self, at: int, default: Any = None) -> Any:
        """Returns a constant input as Python's numbers, or `default` if it is left out or empty."""
        if at in self.varying:
            raise NotImplementedError(f"its input {at} depends on the image")
        return self.arrays[at].tolist() if at in self.arrays and self.arrays[at].size else default

    def axis(self, default: int = 0) -> int:
        """Returns the attribute `axis`, counted from the end."""
        return self.from_end([self.attributes.get("axis", default)])[0]

    def from_end(self, axes: Sequence[int]) -> list[int]:
        rank = len(self.shapes[0])
        return [axis % rank - rank for axis in axes]

    def apart(self, at: int) -> Tensor:
        """Returns an input with an axis for the batch before its own. A constant is repeated along it."""
        if at in self.varying:
            return self.varying[at].reshape(-1, *self.shapes[at])
        return self[at].expand(self.images.shape[0], *self.shapes[at])

    def along(self, axes: Sequence[int], at: int = 0) -> Tensor:
        """Returns an input in a form in which an operator can work along these axes."""
        if -len(self.shapes[at]) in axes:
            return self.apart(at)
        return self.varying[at] if at in self.varying else self.apart(at).flatten(0, 1)

    def broadcast(self, least_rank: int = 1) -> list[Tensor]:
        """Returns all inputs in forms that broadcast as their shapes do. Below `least_rank`, none stays stacked."""
        rank = max(map(len, self.shapes.values()))

        def can_stay(at: int) -> bool:
            shape = self.shapes[at]
            if at in self.varying:
                return len(shape) == rank and shape[0] == self.shape[0]
            return len(shape) < rank or shape[0] == 1

        def aligned(at: int) -> Tensor:
            return self[at].reshape(-1, *[1] * (rank - len(self.shapes[at])), *self.shapes[at])

        stays = rank >= least_rank and all(map(can_stay, self.shapes))
        return [self[at] if stays or at not in self.varying else aligned(at) for at in self.shapes]
