"""A recipe as plain data, before validation, with the place where each key was written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Key = tuple[str | int, ...]
"""The way to a value through mappings and lists, such as `("train", "mix", 0)`."""


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    """Where each key was written, in words for messages."""

    def override(self, other: "Document") -> None:
        """Lays `other` over this document. Mappings merge key by key; any other value replaces the old one."""
        self.values = merged(self.values, other.values)
        self.places |= other.places

    def place_of(self, key: Key) -> str:
        """Returns where this key, or the nearest one around it, was written."""
        for length in range(len(key), 0, -1):
            if key[:length] in self.places:
                return self.places[key[:length]]
        return "The recipe"


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with the values of `over`, merging the mappings that both have under one key."""
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = merged(base[key], value)
        else:
            result[key] = value
    return result
