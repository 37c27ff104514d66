"""Builds one validated recipe from a file, flags and `--set`, each overriding the one before."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deploykit.common.config.document import Document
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
    document = Document() if base is None else read_document(find_recipe(base))
    if document.values.get("allow_pickle"):
        where = document.place_of(("allow_pickle",))
        raise UsageError(f"{where}: a file cannot grant allow_pickle; pass {flag('allow_pickle', True)} yourself.")
    given = {name: value for name, value in (flags or {}).items() if value is not None}
    document.override(Document(given, {(name,): flag(name) for name in given}))
    if isinstance(settings, Mapping):
        for dotted, value in settings.items():
            document.override(one_value(dotted, value))
    else:
        for setting in [settings] if isinstance(settings, str) else settings:
            document.override(read_setting(setting))
    try:
        return Recipe.model_validate(normalised(document.values))
    except ValidationError as error:
        raise explained(error, document) from error
