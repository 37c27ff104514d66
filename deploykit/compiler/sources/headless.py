"""Models without a classifier, which give their features."""

from dataclasses import replace

from torch import nn

from deploykit.compiler.sources.source import SourceModel
from deploykit.errors import UsageError

_NAMES_OF_A_HEAD = ("fc", "classifier", "head", "heads", "linear")


def has_no_head(module: nn.Module) -> bool:
    """Whether it is one of timm's with `num_classes=0`, or its head was replaced by `nn.Identity`."""
    if getattr(module, "num_classes", None) == 0:
        return True
    children = list(module.named_children())
    if not children:
        return False
    name, last = children[-1]
    return name in _NAMES_OF_A_HEAD and isinstance(last, nn.Identity)


def without_head(built: SourceModel) -> SourceModel:
    """Replaces the last layer by nothing. Raises UsageError unless that layer is linear."""
    layers = [(name, part) for name, part in built.module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    name, last = layers[-1]
    if not isinstance(last, nn.Linear):
        raise UsageError("This model's head is no linear layer; name a file.py:factory that returns its features.")
    built.module.set_submodule(name, nn.Identity())
    return replace(built, classes=None, is_headless=True)
