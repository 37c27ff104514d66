"""Rewrites weights that were saved under other keys than the model's, by an older or foreign library."""

import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from torch import Tensor, nn

from deploykit.compiler.checkpoints.reading import Checkpoint

log = logging.getLogger(__name__)

State = dict[str, Tensor]

# What timm's modules call the function that converts their older checkpoints.
_TIMM_FILTER = re.compile(r"(checkpoint)?_filter_fn(_classifier|_encoder)?")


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
