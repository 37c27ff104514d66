"""A library's model as the user gave it, which is what our adapters are checked against."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from torch import Tensor, nn

from deploykit.errors import ModelError, first_line

M = TypeVar("M", bound=nn.Module)

Detections: TypeAlias = Sequence[Mapping[str, Tensor]]
"""For each image: `boxes` as corners in its pixels, `scores` and `labels`, as torchvision and transformers give."""


@dataclass(frozen=True)
class Query:
    """What an original is asked."""

    batch: Tensor
    """Normalised images."""
    content: Tensor
    """Of shape (batch, height, width): 1 where the image is, and 0 where it was padded."""
    min_score: float = 0
    """A detector leaves out the boxes that score no more."""


@dataclass(frozen=True)
class Original:
    """Answers with the model's own `forward` and its library's own post-processing."""

    module: nn.Module
    answer: Callable[[Query], Tensor | Detections] | None
    """Gives rows of values, logits or classes for each pixel, or boxes. None if the post-processing is unknown."""


def sharing_weights(module: M) -> M:
    """Copies a module's structure but not its tensors, so that an adapter can change it and the original stays."""
    return copy_of(module, shared=[*module.parameters(), *module.buffers()])


def copy_of(module: M, shared: Iterable[Tensor] = ()) -> M:
    """Copies a module, except its `shared` tensors. Raises ModelError."""
    # Weight norm and pruning keep a computed weight as an attribute, and deepcopy refuses a computed tensor.
    computed: dict[int, Any] = {}
    for part in module.modules():
        for value in (*vars(part).values(), *part.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                computed[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(module, computed | {id(tensor): tensor for tensor in shared})
    except Exception as error:
        raise ModelError(
            f"The module cannot be copied ({first_line(error)}); name a function that builds it, as file.py:factory."
        ) from error
