"""Reads YAML into plain data, following `!include` and remembering where each key was written."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from deploykit.errors import UsageError, quoted, shortened
from deploykit.host.locations import shipped
from deploykit.host.textfiles import read_text

Key = tuple[str | int, ...]

_LARGEST_MEGABYTES = 1
_MOST_VALUES = 100_000
_DEEPEST = 32
_BAD_SCALAR = (ValueError, KeyError, IndexError)  # what PyYAML raises for a value that does not fit its type
_VALUES_FOR_A_FILE = 500  # which bounds the number of includes


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `1e-4` as a string, and `2024-01-31` as a date. No field is a date."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[+-]?(?:\d+\.?\d*|\.\d+)[eE][+-]?\d+$"), list("+-.0123456789")
)


@dataclass(frozen=True)
class Place:
    """Where a value was written: in words for messages, and as the folder that its paths are relative to."""

    text: str
    folder: Path | None = None


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, Place] = field(default_factory=dict)

    def override(self, other: "Document") -> None:
        """Mappings merge key by key; any other value replaces the old one."""
        self.values = _merged(self.values, other.values)
        self.places |= other.places

    def place_of(self, key: Key) -> Place:
        """Where this key, or the nearest one around it, was written."""
        known = (self.places.get(key[:length]) for length in range(len(key), 0, -1))
        return next((place for place in known if place), Place("The recipe"))


@dataclass
class _Budget:
    """Aliases and includes let a few lines stand for billions of values."""

    values: int = _MOST_VALUES

    def spend_on(self, node: yaml.Node, where: str, around: tuple[yaml.Node, ...] = ()) -> None:
        self.values -= 1
        if node in around:
            raise UsageError(f"{where}, line {node.start_mark.line + 1}: this value refers to itself.")
        if len(around) > _DEEPEST:
            raise RecursionError
        if self.values < 0:
            raise UsageError(f"{where} holds over {_MOST_VALUES:,} values, with its aliases and includes written out.")
        if isinstance(node, yaml.CollectionNode):
            for child in chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value:
                self.spend_on(child, where, (*around, node))


@contextmanager
def _refusing_depth(where: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UsageError(f"{where} is nested more than {_DEEPEST} levels deep.") from None


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = _merged(base[key], value) if both else value
    return result


def read_document(path: Path) -> Document:
    places: dict[Key, Place] = {}
    with _refusing_depth(str(path)):
        values = _read(path, (), places, (), _Budget())
    if not isinstance(values, dict):
        raise UsageError(f"{path} is not a recipe: it should hold `key: value` lines.")
    return Document(values, places)


def read_setting(setting: str) -> Document:
    """One `--set KEY=VALUE`. The key may be dotted, and the value is YAML."""
    dotted, equals, text = setting.partition("=")
    if not equals or not dotted.strip():
        raise UsageError(f"--set takes KEY=VALUE, such as train.steps=100, not {setting!r}.")
    try:
        with _refusing_depth(f"--set {dotted}"):
            loader = _Loader(text)
            if root := loader.get_single_node():
                _Budget().spend_on(root, f"--set {dotted}")
            value = root and loader.construct_document(root)
    except (yaml.YAMLError, *_BAD_SCALAR) as error:
        raise UsageError(f"--set {shortened(setting, 120)}: the value is not valid YAML; put it in quotes.") from error
    return one_value(dotted.strip(), value)


def one_value(dotted: str, value: Any) -> Document:
    key = tuple(dotted.split(".", _DEEPEST))
    for part in reversed(key):
        value = {part: value}
    return Document(value, {key[:length]: Place(f"--set {dotted}") for length in range(1, len(key) + 1)})


def _read(path: Path, at: Key, places: dict[Key, Place], including: tuple[Path, ...], budget: _Budget) -> Any:
    if path.resolve() in (parent.resolve() for parent in including):
        raise UsageError(f"Recipes include each other in a cycle: {' -> '.join(map(str, (*including, path)))}.")

    def convert(node: yaml.Node, key: Key) -> Any:
        where = f"{path}, line {node.start_mark.line + 1}"
        if node.tag == "!include":
            # The shipped recipes come second, so that a copy of one still finds those that it builds on.
            files = (folder / str(node.value) for folder in (path.parent, shipped("recipes")))
            if not isinstance(node, yaml.ScalarNode) or not (included := next(filter(os.path.isfile, files), None)):
                raise UsageError(f"{where}: !include needs the path of a file, relative to this one.")
            return _read(included, key, places, (*including, path), budget)
        if isinstance(node, yaml.ScalarNode) and key[:1] == ("labels",) and len(key) == 2:
            return node.value  # as written: `no` and `007` are names here
        if isinstance(node, yaml.ScalarNode) or not node.tag.endswith((":seq", ":map")):
            try:
                return loader.construct_object(node, deep=True)  # the safe loader refuses Python tags
            except _BAD_SCALAR:
                raise UsageError(f"{where}: {quoted(node.value)} cannot be read; put it in quotes.") from None
        if isinstance(node, yaml.SequenceNode):
            for position, item in enumerate(node.value):
                places[(*key, position)] = Place(f"{path}, line {item.start_mark.line + 1}", path.parent)
            return [convert(item, (*key, position)) for position, item in enumerate(node.value)]

        result: dict[str, Any] = {}
        seen = set()
        # What `<<` brings in comes first, so that the mapping's own keys override it.
        for name, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            line = f"{path}, line {name.start_mark.line + 1}"
            if name.value == "<<":
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base := convert(part, key), dict):
                        raise UsageError(f"{line}: `<<` takes `key: value` lines, or a file of them.")
                    result = _merged(result, base)
                continue
            if not isinstance(name, yaml.ScalarNode) or name.value in seen:
                raise UsageError(f"{line}: the key {quoted(name.value)} is given twice, or is not a plain word.")
            seen.add(name.value)
            places[(*key, name.value)] = Place(line, path.parent)
            inherited = {name.value: result.get(name.value)}
            result |= _merged(inherited, {name.value: convert(value, (*key, name.value))})
        return result

    try:
        loader = _Loader(read_text(path, _LARGEST_MEGABYTES))
        if (root := loader.get_single_node()) is None:
            return None
        budget.values -= _VALUES_FOR_A_FILE
        budget.spend_on(root, str(path))
        return convert(root, at)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: this is not valid YAML ({error.problem}).") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: it holds a control character.") from error
