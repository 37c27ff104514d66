"""Folds the parts in which torch saves a pruned or normalised weight into the one tensor that a plain model has."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from deploykit.checkpoints.conversion import State

Join = Callable[[Tensor, Tensor], Tensor]


def _weight_normalised(length: Tensor, direction: Tensor) -> Tensor:
    """Computes g * v / |v|, with the norm over the axes along which g has only one value."""
    axes = list(range(direction.ndim))
    if length.ndim > 0:
        axes = [axis for axis in axes if length.shape[axis] == 1]
    weight: Tensor = direction * (length / torch.linalg.vector_norm(direction, dim=axes, keepdim=True))
    return weight


def split_keys(key: str) -> Iterator[tuple[str, str, Join]]:
    """Yields each pair of keys under which pruning or weight norm would save this tensor, and what joins the pair."""
    yield f"{key}_orig", f"{key}_mask", torch.mul
    yield f"{key}_g", f"{key}_v", _weight_normalised
    yield f"{_parametrized(key)}.original0", f"{_parametrized(key)}.original1", _weight_normalised


def _parametrized(key: str) -> str:
    """Turns `fc.weight` into `fc.parametrizations.weight`."""
    owner, dot, name = key.rpartition(".")
    return f"{owner}{dot}parametrizations.{name}"


def joined(state: State, wanted: Mapping[str, Tensor]) -> State:
    """Returns `state` with each tensor joined that the model has whole and the file has in two parts."""
    result = dict(state)
    for key in wanted.keys() - state.keys():
        for first, second, join in split_keys(key):
            if first in result and second in result and result[second].shape == wanted[key].shape:
                result[key] = join(result.pop(first).float(), result.pop(second).float())
    return result
