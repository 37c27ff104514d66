"""Folds the parts in which torch saves a pruned or normalised weight into the one tensor that a plain model has."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from deploykit.compiler.checkpoints.conversion import State

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVERGED_COSINE = 0.99


def saved_forms(key: str, layer: nn.Module | None = None) -> dict[tuple[str, ...], Callable[..., Tensor]]:
    """Maps each set of keys under which torch may save this tensor to the function that joins those parts."""
    owner, dot, name = key.rpartition(".")
    parametrized = f"{owner}{dot}parametrizations.{name}"
    spectral = partial(_spectrally_normalised, layer)
    return {
        (f"{key}_orig", f"{key}_mask"): torch.mul,
        (f"{key}_g", f"{key}_v"): _weight_normalised,
        (f"{key}_orig", f"{key}_u", f"{key}_v"): spectral,
        (f"{parametrized}.original0", f"{parametrized}.original1"): _weight_normalised,
        (f"{parametrized}.original", f"{parametrized}.0._u", f"{parametrized}.0._v"): spectral,
    }


def folded(state: State, wanted: Mapping[str, Tensor], module: nn.Module) -> State:
    """Returns `state` with each tensor joined that the model has whole and the file has in parts."""
    result = dict(state)
    layers = dict(module.named_modules(remove_duplicate=False))
    for key in wanted.keys() - state.keys():
        for parts, join in saved_forms(key, layers.get(key.rpartition(".")[0])).items():
            if all(part in result for part in parts):
                with suppress(IndexError, RuntimeError):  # parts that do not fit each other stay, and are reported
                    result[key] = join(*(result[part].float() for part in parts))
                    for part in parts:
                        del result[part]
    return result


def _weight_normalised(length: Tensor, direction: Tensor) -> Tensor:
    """Computes g * v / |v|, with the norm over the axes along which g has only one value."""
    axes = [axis for axis in range(direction.ndim) if length.ndim == 0 or length.shape[axis] == 1]
    weight: Tensor = direction * (length / torch.linalg.vector_norm(direction, dim=axes, keepdim=True))
    return weight


def _spectrally_normalised(layer: nn.Module | None, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Computes W / (u . W v), as `eval()` does.

    The axis that gives W its rows is not saved. Where several have the length of u, it is the one for which W v points
    along u, as power iteration leaves it, or else torch's default for the layer.
    """
    axes = (1 if isinstance(layer, _TRANSPOSED) else 0, *range(weight.ndim))
    products = [weight.movedim(axis, 0).reshape(len(u), -1) @ v for axis in axes if weight.shape[axis] == len(u)]
    converged = [product for product in products if torch.cosine_similarity(u, product, dim=0) > _CONVERGED_COSINE]
    return weight / (u @ (converged or products)[0])
