"""Puts weights into a module by its own `load_state_dict`, so that the module's hooks and overrides take part."""

import inspect
import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from deploykit.errors import ModelError, first_line


class Applied(NamedTuple):
    missing: set[str]
    unexpected: set[str]
    mismatched: set[str]
    """The keys of another shape than the model's. They were left out, so they are missing too."""


def apply_state(module: nn.Module, state: Mapping[str, Any], versions: Mapping[str, Any], source: str) -> Applied:
    """Loads `state` into `module`, leaving out the tensors whose shape the module refuses.

    Args:
        module: The model, which is changed in place.
        state: Tensors and extra state, under the model's keys.
        versions: The `_metadata` that a state dict carries, by which a module knows an older form of itself.
        source: The checkpoint's name, for messages.

    Raises:
        ModelError: The module refuses the state for another reason than a shape.
    """
    mismatched: set[str] = set()
    while True:
        given: Any = OrderedDict((key, value) for key, value in state.items() if key not in mismatched)
        given._metadata = versions
        try:
            missing, unexpected = _load(module, given)
            return Applied(set(missing), set(unexpected), mismatched)
        except Exception as error:
            # Only the module knows whether it can take another shape, and it tells only in this way.
            refused = set(re.findall(r"size mismatch for (\S+):", str(error))) & given.keys()
            if not refused:
                raise ModelError(f"{source} does not load into the model: {first_line(error)}.") from error
            mismatched |= refused


def _load(module: nn.Module, state: Mapping[str, Any]) -> Any:
    """Returns the missing and the unexpected keys. An override may lack `strict`, or return nothing."""
    takes_strict = len(inspect.signature(module.load_state_dict).parameters) > 1
    result = module.load_state_dict(state, strict=False) if takes_strict else None
    return result or nn.Module.load_state_dict(module, state, strict=False)
