"""Gives each layer its bit widths, or leaves it in float."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deploykit.errors import UsageError, join_first


class Widths(NamedTuple):
    weights: int = 8
    activations: int = 8
    """The width of the layer's input. Residual connections and other tensors that only pass values on stay at 8."""


@dataclass(frozen=True)
class WidthRules:
    """Says how many bits each layer gets. `layer_bits` and `keep_float` name layers by regular expressions."""

    usual: Widths
    keep_ends: bool
    """Whether the first and the last layer stay at 8 bits."""
    layer_bits: Mapping[str, tuple[int | None, int | None]]
    """The widths of weights and of activations. None leaves one as it is."""
    keep_float: Sequence[str]

    def widths_of(self, layers: Sequence[str]) -> dict[str, Widths]:
        """Returns the widths of `layers`, which must be in the order that they run.

        A pattern overrides the rule for the ends, and earlier patterns.
        """
        widths = dict.fromkeys(layers, self.usual)
        if self.keep_ends:
            widths[layers[0]] = widths[layers[-1]] = Widths()
        for pattern, (weights, activations) in self.layer_bits.items():
            for name in _matching(pattern, layers, "layer_bits"):
                widths[name] = Widths(weights or widths[name].weights, activations or widths[name].activations)
        return widths

    def float_layers_of(self, layers: Collection[str]) -> frozenset[str]:
        return frozenset(name for pattern in self.keep_float for name in _matching(pattern, layers, "keep_float"))


def _matching(pattern: str, layers: Collection[str], setting: str) -> list[str]:
    matched = [name for name in layers if re.search(pattern, name)]
    if not matched:
        raise UsageError(f"{setting}: {pattern!r} matches no layer; they are named like {join_first(layers)}.")
    return matched
