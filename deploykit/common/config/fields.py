"""Looks up what each key of a recipe takes, so that a value is read by its field and not by its looks."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from deploykit.common.config.schema import Recipe
from deploykit.common.config.traits import HoldsPath

Key = tuple[str | int, ...]
"""The way to a value through mappings and lists, such as `("train", "mix", 0)`."""


def _leaf_types(annotation: Any) -> Iterator[Any]:
    """Yields the plain types, sections and literal values inside an annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is Annotated:
        yield from _leaf_types(arguments[0])
    elif origin in (None, dict):
        yield origin or annotation
    else:
        for argument in arguments:
            if argument is not Ellipsis:
                yield from _leaf_types(argument)


@cache
def recipe_fields(section: type[BaseModel] = Recipe) -> dict[str, FieldInfo]:
    """Maps each dotted key, such as `train` and `train.steps`, to its field."""
    fields = {}
    for name, field in section.model_fields.items():
        fields[name] = field
        for kind in _leaf_types(field.annotation):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                fields |= {f"{name}.{key}": inner for key, inner in recipe_fields(kind).items()}
    return fields


def dotted_key(key: Key) -> str:
    """Joins the names in a key, without its positions in lists."""
    return ".".join(part for part in key if isinstance(part, str))


def _field_at(key: Key) -> FieldInfo | None:
    """Finds a key's field, or returns None for an unknown key. A teacher has the fields of a recipe."""
    return recipe_fields().get(dotted_key(key).rpartition("train.teacher.")[2])


def _types_at(key: Key) -> set[Any]:
    """Returns the types and the words that a key takes. An unknown key takes None, so that it stays for its error."""
    field = _field_at(key)
    return set(_leaf_types(field.annotation)) if field else {NoneType}


def takes_text(key: Key) -> bool:
    """Tells whether a field takes only text or paths, so that `no` and `007` must stay as they are written."""
    return _types_at(key) - {NoneType} in ({str}, {Path}, {str, Path})


def is_class_name(key: Key) -> bool:
    return key[-2:-1] == ("labels",) and takes_text(key)


def is_path(key: Key, text: str) -> bool:
    """Tells a field's path from its other forms: a URL, a class name, or the name of a dataset or a shipped file."""
    field = _field_at(key)
    if field is None or "://" in text or is_class_name(key):
        return False
    return any(isinstance(trait, HoldsPath) and not trait.unless(text) for trait in field.metadata)


def normalised(value: Any, key: Key = ()) -> Any:
    """Spells each choice as its field does, whatever its case, and drops the keys that were left empty."""
    if isinstance(value, list):
        return [normalised(item, key) for item in value]
    if isinstance(value, dict):
        given = [name for name in value if value[name] is not None or NoneType in _types_at((*key, name))]
        return {name: normalised(value[name], (*key, name)) for name in given}
    if isinstance(value, str):
        for choice in _types_at(key):
            if isinstance(choice, str) and choice.casefold() == value.casefold():
                return choice
    return value
