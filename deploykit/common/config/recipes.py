"""Builds one validated recipe from a file, flags and `--set`, each overriding the one before."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deploykit.common.config.document import Document, Key, Place
from deploykit.common.config.explaining import explained
from deploykit.common.config.fields import normalised
from deploykit.common.config.reading import one_value, read_document, read_setting
from deploykit.common.config.schema import Recipe
from deploykit.common.host.locations import shipped
from deploykit.errors import UsageError, did_you_mean
from deploykit.spelling import flag


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("recipes").glob("*.yaml"))}


def shipped_table(name: str) -> Path | None:
    """Returns the shipped calibration table of this name, or None if there is none."""
    return next((path for path in shipped("calib").glob("*.json") if path.stem == name), None)


def find_recipe(name_or_file: str | os.PathLike[str]) -> Path:
    """Returns the file at this path, or else the shipped recipe of this name."""
    if Path(name_or_file).is_file():
        return Path(name_or_file)
    name = os.fspath(name_or_file)
    known = shipped_recipes()
    if name not in known:
        raise UsageError(f"There is no recipe file or shipped recipe {name!r}{did_you_mean(name, known)}.")
    return known[name]


def build_recipe(
    base: str | os.PathLike[str] | None = None,
    flags: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | Sequence[str] = (),
) -> Recipe:
    """Combines a recipe file, flags and settings, each overriding the one before, and validates the result.

    Args:
        base: A recipe file, or the name of a shipped recipe.
        flags: Values of top-level fields. A flag of None counts as not given.
        settings: `KEY=VALUE` strings as `--set` takes them, or a mapping of dotted keys to values.

    Raises:
        UsageError: A key is unknown or a value is wrong. The message says where it was written.
    """
    document = Document()
    if base is not None:
        document = read_document(find_recipe(base))
        _anchor_paths(document.values, (), document)
    if document.values.get("allow_pickle"):
        where = document.place_of(("allow_pickle",)).text
        raise UsageError(f"{where}: a file cannot grant allow_pickle; pass {flag('allow_pickle', True)} yourself.")
    given = {name: value for name, value in (flags or {}).items() if value is not None}
    document.override(Document(given, {(name,): Place(flag(name)) for name in given}))
    for setting in _setting_documents(settings):
        document.override(setting)
    try:
        return Recipe.model_validate(normalised(document.values))
    except ValidationError as error:
        raise explained(error, document) from error


def _setting_documents(settings: Mapping[str, Any] | Sequence[str]) -> list[Document]:
    if isinstance(settings, str):
        return [read_setting(settings)]
    if isinstance(settings, Mapping):
        return [one_value(dotted, value) for dotted, value in settings.items()]
    return [read_setting(setting) for setting in settings]


def _anchor_paths(section: Any, at: Key, document: Document) -> None:
    """Rewrites each path in the section at key `at`, so that it starts from the file that it was written in."""
    if not isinstance(section, dict):
        return
    for name, value in section.items():
        if _holds_paths(name, value):
            section[name] = _anchored(value, (*at, name), document)
        elif name in ("train", "teacher"):
            _anchor_paths(value, (*at, name), document)
        elif name == "mix" and isinstance(value, list):
            for position, part in enumerate(value):
                _anchor_paths(part, (*at, name, position), document)


def _holds_paths(name: str, value: Any) -> bool:
    """Tells a field's paths from its other forms: class names, or the name of a dataset or of a shipped file."""
    if isinstance(value, dict):
        return False
    if name in ("checkpoint", "baseline"):
        return True
    if name == "labels":
        return not isinstance(value, list)
    if name == "calib":
        return shipped_table(str(value)) is None
    if name == "teacher":
        return str(value) not in shipped_recipes()
    if name in ("data", "val"):
        return not re.fullmatch(r"\w{2,}:\w+", str(value))  # as in cifar10:train
    if name in ("model", "transform"):
        return ".py:" in str(value)
    return False


def _anchored(value: Any, key: Key, document: Document) -> Any:
    if isinstance(value, list):
        return [_anchored(item, (*key, position), document) for position, item in enumerate(value)]
    folder = document.place_of(key).folder
    if not isinstance(value, str) or "://" in value or folder is None:
        return value
    return str(folder / Path(value).expanduser())
