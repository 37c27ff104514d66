"""Looks up what each key of a recipe takes, so that a value is read by its field and not by its looks."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel

from deploykit.common.config.document import Key
from deploykit.common.config.schema import Recipe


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
def field_types(section: type[BaseModel] = Recipe) -> dict[str, list[Any]]:
    """Maps each dotted key, such as `train` and `train.steps`, to the types and the words that it takes."""
    types = {}
    for name, field in section.model_fields.items():
        types[name] = list(_leaf_types(field.annotation))
        for kind in types[name]:
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                types |= {f"{name}.{key}": inner for key, inner in field_types(kind).items()}
    return types


def dotted_key(key: Key) -> str:
    """Joins the names in a key, without its positions in lists."""
    return ".".join(part for part in key if isinstance(part, str))


def takes_text(key: Key) -> bool:
    """Tells whether a field takes only text or paths, so that `no` and `007` must stay as they are written."""
    types = set(field_types().get(dotted_key(key), ())) - {NoneType}
    return bool(types) and types <= {str, Path}


def normalised(value: Any, key: Key = ()) -> Any:
    """Spells each choice as its field does, whatever its case, and drops the keys that were left empty."""
    if isinstance(value, list):
        return [normalised(item, key) for item in value]
    if isinstance(value, dict):
        given = {name: inner for name, inner in value.items() if inner is not None or _keeps_none((*key, name))}
        return {name: normalised(inner, (*key, name)) for name, inner in given.items()}
    if isinstance(value, str):
        for choice in field_types().get(dotted_key(key), ()):
            if isinstance(choice, str) and choice.casefold() == value.casefold():
                return choice
    return value


def _keeps_none(key: Key) -> bool:
    """An unknown key stays, so that it gets its error."""
    return NoneType in field_types().get(dotted_key(key), [NoneType])
