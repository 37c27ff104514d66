"""Gives each layer its bit widths."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from deploykit.config.schema import Recipe
from deploykit.errors import UsageError, some


class Widths(NamedTuple):
    weights: int = 8
    activations: int = 8
    """Of the layer's input. Skips and other tensors that only pass values along stay at 8 bits."""


def widths_of(layers: Sequence[str], recipe: Recipe) -> dict[str, Widths]:
    """`layers` are in the order that they run. Later patterns override earlier ones, and the rule for the ends."""
    widths = dict.fromkeys(layers, Widths(recipe.weight_bits or recipe.bits, recipe.activation_bits or recipe.bits))
    if recipe.keep_ends:
        widths |= dict.fromkeys((layers[0], layers[-1]), Widths())
    for pattern, bits in recipe.layer_bits.items():
        changes = dict.fromkeys(Widths._fields, bits) if isinstance(bits, int) else bits.model_dump(exclude_none=True)
        widths |= {name: widths[name]._replace(**changes) for name in matching(pattern, layers, "layer_bits")}
    return widths


def matching(pattern: str, layers: Collection[str], field: str) -> list[str]:
    if not (matched := [name for name in layers if re.search(pattern, name)]):
        raise UsageError(f"{field}: {pattern!r} matches no layer; they are named like {some(layers)}.")
    return matched
