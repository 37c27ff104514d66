"""Reads a YAML file or a `--set` into a `Document`, following `!include`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from deploykit.common.config.fields import Key, is_class_name, is_path, takes_text
from deploykit.common.host.locations import shipped
from deploykit.common.host.textfiles import read_text
from deploykit.errors import UsageError, quoted, shortened
from deploykit.spelling import flag, override

_MAX_VALUES = 100_000
DEEPEST = 32
_BAD_SCALAR = (ValueError, KeyError, IndexError)  # what PyYAML raises for a value that does not fit its type
_VALUES_FOR_A_FILE = 500  # which bounds the number of includes


class _Loader(yaml.SafeLoader):
    """Departs from YAML 1.1, which reads `1e-4` as a string and `2024-01-31` as a date. No field is a date."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[+-]?(?:\d+\.?\d*|\.\d+)[eE][+-]?\d+$"), list("+-.0123456789")
)


@dataclass
class Document:
    """A recipe as plain data, before validation."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    """Where each key was written, in words for messages."""

    def set(self, key: Key, value: Any, where: str) -> None:
        """Lays a value over this document. Mappings merge key by key; any other value replaces the old one."""
        for part in reversed(key):
            value = {part: value}
        self.values = _merged(self.values, value)
        self.places |= {key[:length]: where for length in range(1, len(key) + 1)}

    def place_of(self, key: Key) -> str:
        """Returns where this key, or the nearest one around it, was written."""
        for length in range(len(key), 0, -1):
            if key[:length] in self.places:
                return self.places[key[:length]]
        return "The recipe"


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with the values of `over`, merging the mappings that both have under one key."""
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = _merged(base[key], value)
        else:
            result[key] = value
    return result


@dataclass
class _Budget:
    """Limits a recipe's size, since aliases and includes let a few lines stand for billions of values."""

    values: int = _MAX_VALUES

    def spend_on(self, node: yaml.Node, where: str, around: tuple[yaml.Node, ...] = ()) -> None:
        """Counts `node` and all that it holds. `around` is the nodes that it is nested in."""
        self.values -= 1
        if node in around:
            raise UsageError(f"{where}, line {node.start_mark.line + 1}: this value refers to itself.")
        if len(around) > DEEPEST:
            raise RecursionError
        if self.values < 0:
            raise UsageError(f"{where} holds over {_MAX_VALUES:,} values, with its aliases and includes written out.")
        if isinstance(node, yaml.CollectionNode):
            for child in chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value:
                self.spend_on(child, where, (*around, node))


@contextmanager
def _refusing_depth(where: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UsageError(f"{where} is nested more than {DEEPEST} levels deep.") from None


def read_document(path: Path) -> Document:
    """Reads a recipe file and the files that it includes."""
    places: dict[Key, str] = {}
    with _refusing_depth(str(path)):
        values = _FileReader(path, places, _Budget()).read(())
    if not isinstance(values, dict):
        raise UsageError(f"{path} is not a recipe: it should hold `key: value` lines.")
    return Document(values, places)


def read_setting(setting: str) -> tuple[str, Any]:
    """Reads the key and the value of one `--set KEY=VALUE`. The key may be dotted, and the value is YAML."""
    dotted, equals, text = setting.partition("=")
    if not equals or not dotted.strip():
        raise UsageError(f"{flag('set')} takes KEY=VALUE, such as train.steps=100, not {setting!r}.")
    try:
        with _refusing_depth(override(dotted)):
            root, value = yaml.compose(text, _Loader), None
            if root is not None:
                _Budget().spend_on(root, override(dotted))
                value = _value_of(root, (dotted.strip(),))
    except (yaml.YAMLError, *_BAD_SCALAR) as error:
        where = override(shortened(setting, 120))
        raise UsageError(f"{where}: the value is not valid YAML; put it in quotes.") from error
    return dotted.strip(), value


def _value_of(node: yaml.Node, key: Key) -> Any:
    """Keeps a value as it is written if its field takes text. In a list of class names, even `null` stays."""
    is_null_or_tagged = not node.tag.endswith((":str", ":bool", ":int", ":float", ":timestamp"))
    if isinstance(node, yaml.ScalarNode) and (is_class_name(key) or (takes_text(key) and not is_null_or_tagged)):
        return node.value
    return _Loader("").construct_document(node)  # the safe loader refuses Python tags


@dataclass
class _FileReader:
    """Turns one YAML file into plain data. All the files of a recipe share `places` and `budget`."""

    path: Path
    places: dict[Key, str]
    budget: _Budget
    including: tuple[Path, ...] = ()
    """The files whose includes led to this one."""

    def read(self, key: Key) -> Any:
        """Reads the file that is included under `key`, which is () for the recipe itself."""
        path = self.path
        if path.resolve() in (parent.resolve() for parent in self.including):
            cycle = " -> ".join(map(str, (*self.including, path)))
            raise UsageError(f"Recipes include each other in a cycle: {cycle}.")
        try:
            root = yaml.compose(read_text(path, max_megabytes=1), _Loader)
            if root is None:
                return None
            self.budget.values -= _VALUES_FOR_A_FILE
            self.budget.spend_on(root, str(path))
            return self._convert(root, key)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise UsageError(f"{path}, line {line}: this is not valid YAML ({error.problem}).") from error
        except yaml.YAMLError as error:
            raise UsageError(f"{path} is not valid YAML: it holds a control character.") from error

    def _convert(self, node: yaml.Node, key: Key) -> Any:
        if node.tag == "!include":
            return replace(self, path=self._included_file(node), including=(*self.including, self.path)).read(key)
        if isinstance(node, yaml.ScalarNode) or not node.tag.endswith((":seq", ":map")):
            return self._single_value(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self._entry(item, (*key, position), item) for position, item in enumerate(node.value)]
        return self._mapping(node, key)

    def _entry(self, node: yaml.Node, key: Key, written_at: yaml.Node) -> Any:
        self.places[key] = self._where(written_at)
        return self._convert(node, key)

    def _where(self, node: yaml.Node) -> str:
        return f"{self.path}, line {node.start_mark.line + 1}"

    def _included_file(self, node: yaml.Node) -> Path:
        if isinstance(node, yaml.ScalarNode):
            # The shipped recipes come second, so that a copy of one still finds those that it builds on.
            for folder in (self.path.parent, shipped("recipes")):
                file = folder / str(node.value)
                if os.path.isfile(file):  # noqa: PTH113 - pathlib's test raises on a name that is too long
                    return file
        raise UsageError(f"{self._where(node)}: !include needs the path of a file, relative to this one.")

    def _single_value(self, node: yaml.Node, key: Key) -> Any:
        """Reads one value, and makes a path start from this file."""
        try:
            value = _value_of(node, key)
        except _BAD_SCALAR:
            raise UsageError(f"{self._where(node)}: {quoted(node.value)} cannot be read; put it in quotes.") from None
        if isinstance(value, str) and is_path(key, value):
            return str(self.path.parent / Path(value).expanduser())
        return value

    def _mapping(self, node: yaml.Node, key: Key) -> dict[str, Any]:
        # What `<<` brings in comes first, so that the mapping's own keys override it.
        inherited = self._inherited(node, key)
        own: dict[str, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode) or name.value in own:
                problem = f"the key {quoted(name.value)} is given twice, or is not a plain word"
                raise UsageError(f"{self._where(name)}: {problem}.")
            if name.value != "<<":
                own[name.value] = self._entry(value, (*key, name.value), name)
        return _merged(inherited, own)

    def _inherited(self, node: yaml.Node, key: Key) -> dict[str, Any]:
        """Merges what the `<<` keys of a mapping bring in. A later one overrides an earlier one."""
        result: dict[str, Any] = {}
        for name, value in node.value:
            if name.value != "<<":
                continue
            parts = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for part in parts:
                base = self._convert(part, key)
                if not isinstance(base, dict):
                    raise UsageError(f"{self._where(name)}: `<<` takes `key: value` lines, or a file of them.")
                result = _merged(result, base)
        return result
