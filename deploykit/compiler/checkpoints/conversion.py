"""Rewrites weights that were saved in another form: by an older or foreign library, or in parts, as pruned ones are."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from deploykit.compiler.checkpoints.reading import Checkpoint

log = logging.getLogger(__name__)

State = dict[str, Tensor]

# What timm's modules call the function that converts their older checkpoints.
_TIMM_FILTER = re.compile(r"(checkpoint)?_filter_fn(_classifier|_encoder)?")
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVERGED_COSINE = 0.99


def in_current_layout(checkpoint: Checkpoint, module: nn.Module, wanted: Mapping[str, Tensor]) -> Checkpoint:
    """Returns the checkpoint with each set of weights converted, where that makes more of them fit the model."""
    tensors = dict(checkpoint.tensors)
    containers = dict(checkpoint.containers)
    for container in dict.fromkeys(checkpoint.containers.values()):
        state = {name: tensors[name] for name, own in checkpoint.containers.items() if own == container}
        if len(state) < len(wanted) / 3:  # such as an optimizer's state
            continue
        converted = _best_conversion(state, container, module, wanted)
        if converted is None:
            continue
        log.info("%s is in an older or foreign layout, and was converted to the model's.", checkpoint.name)
        for name in state:
            del tensors[name], containers[name]
        tensors |= converted
        containers |= dict.fromkeys(converted, container)
    return replace(checkpoint, tensors=tensors, containers=containers)


def _best_conversion(saved: State, container: str, module: nn.Module, wanted: Mapping[str, Tensor]) -> State | None:
    """Returns the conversion of one dict that fits best, with its prefix put back. None if none improves the fit."""
    prefixes = _shared_prefixes(list(saved), container)
    states = {prefix: {name.removeprefix(prefix): tensor for name, tensor in saved.items()} for prefix in prefixes}
    best_fit = max(_fit(state, wanted) for state in states.values())
    if best_fit >= len(wanted):
        return None
    best = None
    for prefix, state in states.items():
        for converted in _conversions(state, module, wanted):
            if (fit := _fit(converted, wanted)) > best_fit:
                best_fit = fit
                best = {prefix + key: tensor for key, tensor in converted.items()}
    return best


def _shared_prefixes(names: list[str], container: str) -> list[str]:
    """Returns the container's path, alone and with each wrapper that all its keys share, such as `module.`."""
    first = names[0]
    longer = (first[: at + 1] for at in range(len(container), len(first)) if first[at] == ".")
    return [container, *(prefix for prefix in longer if all(name.startswith(prefix) for name in names))]


def _fit(state: State, wanted: Mapping[str, Tensor]) -> int:
    """Counts the tensors whose key and shape are the model's."""
    return sum(key in wanted and has_shape_of(tensor, wanted[key]) for key, tensor in state.items())


def has_shape_of(tensor: Tensor, wanted: Tensor) -> bool:
    """Tells whether `tensor` fits in place of `wanted`. A lazy module's tensor takes any shape."""
    return nn.parameter.is_lazy(wanted) or tensor.shape == wanted.shape


def _conversions(state: State, module: nn.Module, wanted: Mapping[str, Tensor]) -> Iterator[State]:
    """Yields `state` as each converter that the model's library needs would rewrite it."""
    library = type(module).__module__
    if library == "torchvision.models.densenet":  # its layers were once called `norm.1` and `conv.2`
        own_keys = {key.replace(".", ""): key for key in wanted}
        yield {own_keys.get(key.replace(".", ""), key): tensor for key, tensor in state.items()}
    if library.startswith("timm.models."):
        for name in filter(_TIMM_FILTER.fullmatch, dir(sys.modules[library])):
            with suppress(Exception):  # it is written for its own model's weights, and these may be any
                yield dict(getattr(sys.modules[library], name)(dict(state), module))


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
