"""Rewrites weights that were saved in another form than the model's: by an older library, pruned or normalised."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from deploykit.checkpoints.reading import Checkpoint

log = logging.getLogger(__name__)

State = dict[str, Tensor]

# What timm's modules call the function that converts their older checkpoints.
_TIMM_FILTERS = (
    "checkpoint_filter_fn",
    "checkpoint_filter_fn_classifier",
    "checkpoint_filter_fn_encoder",
    "_filter_fn",
)


def _normalised(length: Tensor, direction: Tensor) -> Tensor:
    axes = [axis for axis in range(direction.ndim) if not length.ndim or length.shape[axis] == 1]
    weight: Tensor = direction * (length / torch.linalg.vector_norm(direction, dim=axes, keepdim=True))
    return weight


# How torch stores a tensor as two: the keys of the parts, for a module and a name, and what joins them.
_SPLIT_FORMS: tuple[tuple[str, str, Callable[[Tensor, Tensor], Tensor]], ...] = (
    ("{owner}{name}_orig", "{owner}{name}_mask", torch.mul),
    ("{owner}{name}_g", "{owner}{name}_v", _normalised),
    ("{owner}parametrizations.{name}.original0", "{owner}parametrizations.{name}.original1", _normalised),
)


def split_keys(key: str) -> Iterator[tuple[str, str, Callable[[Tensor, Tensor], Tensor]]]:
    """The pairs of keys under which pruning or weight norm would have saved this tensor."""
    owner, dot, name = key.rpartition(".")
    for first, second, join in _SPLIT_FORMS:
        yield first.format(owner=owner + dot, name=name), second.format(owner=owner + dot, name=name), join


def joined(state: State, wanted: Mapping[str, Tensor]) -> State:
    """`state`, with each tensor whole that the model has whole and the file has in two parts."""
    result = dict(state)
    for key in wanted.keys() - state.keys():
        for first, second, join in split_keys(key):
            if first in result and second in result and result[second].shape == wanted[key].shape:
                result[key] = join(result.pop(first).float(), result.pop(second).float())
    return result


def in_current_layout(checkpoint: Checkpoint, module: nn.Module, wanted: Mapping[str, Tensor]) -> Checkpoint:
    """With each set of weights converted, where that makes more of them fit the model than do as they are."""
    tensors, containers = dict(checkpoint.tensors), dict(checkpoint.containers)
    for container in dict.fromkeys(checkpoint.containers.values()):
        names = [name for name, own in checkpoint.containers.items() if own == container]
        if len(names) < len(wanted) / 3:  # such as an optimizer's state
            continue
        states = {
            prefix: {name.removeprefix(prefix): tensors[name] for name in names}
            for prefix in _shared_prefixes(names, container)
        }
        best_fit = max(_fit(state, wanted) for state in states.values())
        best: tuple[str, State] | None = None
        for prefix, state in states.items() if best_fit < len(wanted) else ():
            for converted in _conversions(state, module, wanted):
                if (fit := _fit(converted, wanted)) > best_fit:
                    best_fit, best = fit, (prefix, converted)
        if best:
            log.info("%s is in an older or foreign layout, and was converted to the model's.", checkpoint.name)
            prefix, converted = best
            for name in names:
                del tensors[name], containers[name]
            tensors |= {prefix + key: tensor for key, tensor in converted.items()}
            containers |= {prefix + key: container for key in converted}
    return replace(checkpoint, tensors=tensors, containers=containers)


def _shared_prefixes(names: list[str], container: str) -> list[str]:
    """The container's path, and that with each wrapper which all its keys share, such as `module.`."""
    first = names[0]
    longer = (first[: at + 1] for at in range(len(container), len(first)) if first[at] == ".")
    return [container, *(prefix for prefix in longer if all(name.startswith(prefix) for name in names))]


def _fit(state: State, wanted: Mapping[str, Tensor]) -> int:
    return sum(key in wanted and has_shape_of(tensor, wanted[key]) for key, tensor in state.items())


def has_shape_of(tensor: Tensor, wanted: Tensor) -> bool:
    """A lazy module's tensor takes any shape."""
    return nn.parameter.is_lazy(wanted) or tensor.shape == wanted.shape


def _conversions(state: State, module: nn.Module, wanted: Mapping[str, Tensor]) -> Iterator[State]:
    library = type(module).__module__
    if library == "torchvision.models.densenet":  # its layers were once called `norm.1` and `conv.2`
        own_keys = {key.replace(".", ""): key for key in wanted}
        yield {own_keys.get(key.replace(".", ""), key): tensor for key, tensor in state.items()}
    if library.startswith("timm.models."):
        for convert in filter(None, map(vars(sys.modules[library]).get, _TIMM_FILTERS)):
            with suppress(Exception):  # it is written for its own model's weights, and these may be any
                yield dict(convert(dict(state), module))
