"""Folds the parts in which torch saves a pruned or normalised weight into the one tensor that a plain model has."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from deploykit.compiler.checkpoints.conversion import State

Join = Callable[[Tensor, Tensor], Tensor]

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVERGED_COSINE = 0.99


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


def spectral_keys(key: str) -> Iterator[tuple[str, str, str]]:
    """Yields the keys of the raw weight and of the vectors u and v, for both of torch's forms of spectral norm."""
    yield f"{key}_orig", f"{key}_u", f"{key}_v"
    yield f"{_parametrized(key)}.original", f"{_parametrized(key)}.0._u", f"{_parametrized(key)}.0._v"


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


def spectral_norm_folded(state: State, wanted: Mapping[str, Tensor], module: nn.Module) -> State:
    """Returns `state` with spectral norm applied to each weight that the model has plain, as `eval()` applies it."""
    result = dict(state)
    layers = dict(module.named_modules(remove_duplicate=False))
    for key in wanted.keys() - state.keys():
        for parts in spectral_keys(key):
            if not all(part in result for part in parts):
                continue
            weight, u, v = (result[part].float() for part in parts)
            sigma = _spectral_norm(weight, u, v, layers.get(key.rpartition(".")[0]))
            if sigma is None:
                continue
            result[key] = weight / sigma
            for part in parts:
                del result[part]
    return result


def _spectral_norm(weight: Tensor, u: Tensor, v: Tensor, layer: nn.Module | None) -> Tensor | None:
    """Computes u . W v, or returns None if the vectors do not fit the weight.

    The axis that gives W its rows is not saved. Where several have the length of u, it is the one for which W v points
    along u, as power iteration leaves it, or else torch's default for the layer.
    """
    default_axis = 1 if isinstance(layer, _TRANSPOSED) else 0
    products = []
    for axis in (default_axis, *range(weight.ndim)):
        if axis >= weight.ndim:
            continue
        matrix = weight.movedim(axis, 0).reshape(weight.shape[axis], -1)
        if matrix.shape == (*u.shape, *v.shape):
            products.append(matrix @ v)
    if not products:
        return None
    for product in products:
        if torch.cosine_similarity(u, product, dim=0) > _CONVERGED_COSINE:
            return u @ product
    return u @ products[0]
