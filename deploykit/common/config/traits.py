"""What a setting's field says of it beside its type. Code asks the schema, and keeps no list of names."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from pydantic import BaseModel, Field, WrapSerializer

from deploykit.common.host.locations import shipped
from deploykit.redaction import without_secrets


class Trait(Enum):
    INHERITED = auto()
    """A training checkpoint passes it on, unless the recipe sets it."""
    QUANTIZER = auto()
    """A PACT checkpoint passes it on, and refuses another value."""
    FILTER = auto()
    """It picks tensors from the weights that a run started with, so only a PACT checkpoint passes it on."""
    FIXED_BY_QAT = auto()
    """`export` cannot change it after `prepare_qat`. Nor can it change the weights or the quantizer."""
    FREE_ON_RESUME = auto()
    """A resumed run may change it, since the result stays the same."""
    PIXELS = auto()
    """It changes what the network sees of a photo, so the model's own transform no longer applies."""
    RESIZE = auto()
    """It chooses the resize, so it excludes the others of its kind."""


@dataclass(frozen=True)
class HoldsPath:
    """Marks a path that starts from the recipe file in which it is written."""

    unless: Callable[[str], object] = lambda _: False
    """Tells the field's other texts from a path, such as the name of a dataset."""


def path_or_shipped(folder: str, pattern: str) -> HoldsPath:
    """Marks a path, in place of which the name of a file in this shipped folder may stand."""
    return HoldsPath(unless=lambda name: name in (file.stem for file in shipped(folder).glob(pattern)))


SECRET = WrapSerializer(lambda value, serialize: without_secrets(serialize(value)))
"""Marks a setting that may hold a password or a token. No dump of a recipe has those."""


def setting(default: Any, description: str, *traits: Trait | HoldsPath | WrapSerializer) -> Any:
    """Declares a field of the recipe."""
    field = Field(default, description=description)
    field.metadata.extend(traits)
    return field


def fields_with(trait: object, section: type[BaseModel]) -> tuple[str, ...]:
    """Returns the names of a section's fields that have this trait."""
    return tuple(name for name, field in section.model_fields.items() if trait in field.metadata)
