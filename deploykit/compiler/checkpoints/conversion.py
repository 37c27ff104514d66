"""Rewrites weights that were saved under other keys than the model's, by an older or foreign library."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from torch import Tensor, nn

from deploykit.compiler.checkpoints.reading import Checkpoint

log = logging.getLogger(__name__)

State = dict[str, Tensor]

# What timm's modules call the function that converts their older checkpoints.
_TIMM_FILTERS = (
    "checkpoint_filter_fn",
    "checkpoint_filter_fn_classifier",
    "checkpoint_filter_fn_encoder",
    "_filter_fn",
)


def in_current_layout(checkpoint: Checkpoint, module: nn.Module, wanted: Mapping[str, Tensor]) -> Checkpoint:
    """Returns the checkpoint with each set of weights converted, where that makes more of them fit the model."""
    tensors = dict(checkpoint.tensors)
    containers = dict(checkpoint.containers)
    for container in dict.fromkeys(checkpoint.containers.values()):
        names = [name for name, own in checkpoint.containers.items() if own == container]
        if len(names) < len(wanted) / 3:  # such as an optimizer's state
            continue
        states = {}
        for prefix in _shared_prefixes(names, container):
            states[prefix] = {name.removeprefix(prefix): tensors[name] for name in names}
        converted = _best_conversion(states, module, wanted)
        if converted is None:
            continue
        log.info("%s is in an older or foreign layout, and was converted to the model's.", checkpoint.name)
        for name in names:
            del tensors[name], containers[name]
        tensors |= converted
        containers |= dict.fromkeys(converted, container)
    return replace(checkpoint, tensors=tensors, containers=containers)


def _best_conversion(states: Mapping[str, State], module: nn.Module, wanted: Mapping[str, Tensor]) -> State | None:
    """Returns the conversion that fits best, with its prefix put back, or None if none improves the fit.

    `states` holds the same weights once for each prefix, with that prefix taken off their keys.
    """
    best_fit = max(_fit(state, wanted) for state in states.values())
    if best_fit >= len(wanted):
        return None
    best = None
    for prefix, state in states.items():
        for converted in _conversions(state, module, wanted):
            fit = _fit(converted, wanted)
            if fit > best_fit:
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
        for name in _TIMM_FILTERS:
            convert = vars(sys.modules[library]).get(name)
            if convert is None:
                continue
            with suppress(Exception):  # it is written for its own model's weights, and these may be any
                yield dict(convert(dict(state), module))
