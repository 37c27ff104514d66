"""Builds one validated recipe from a file, flags and `--set`, each overriding the one before."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deploykit.common.config.fields import dotted_key, normalised, recipe_fields
from deploykit.common.config.reading import DEEPEST, Document, read_document, read_setting
from deploykit.common.config.schema import Recipe
from deploykit.common.host.locations import shipped
from deploykit.errors import UsageError, did_you_mean, quoted
from deploykit.spelling import flag, override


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
    for name, value in (flags or {}).items():
        if value is not None:
            document.set((name,), value, flag(name))
    if isinstance(settings, str):
        settings = [settings]
    for dotted, value in settings.items() if isinstance(settings, Mapping) else map(read_setting, settings):
        document.set(tuple(dotted.split(".", DEEPEST)), value, override(dotted))
    try:
        return Recipe.model_validate(normalised(document.values))
    except ValidationError as error:
        raise _explained(error, document) from error


def _explained(error: ValidationError, document: Document) -> UsageError:
    """Returns the error to show for a document that failed validation."""
    problem = _main_problem(error.errors())
    known = list(recipe_fields())
    key = problem["loc"]
    where = document.place_of(key)
    dotted = dotted_key(key)
    if problem["type"] == "extra_forbidden":
        # A right name may also stand in the wrong section.
        misplaced = [name for name in known if name.rpartition(".")[2] == key[-1]]
        hint = f" (did you mean {misplaced[0]!r}?)" if misplaced else did_you_mean(dotted, known)
        return UsageError(f"{where}: unknown key {quoted(dotted)}{hint}.")
    if key == ("version",):
        return UsageError(f"{where}: this deploykit reads recipes of version 1, not {problem['input']!r}; upgrade it.")
    while dotted and dotted not in known:  # pydantic adds the names of a union's members
        dotted = dotted.rpartition(".")[0]
    if problem["type"] == "missing":
        return UsageError(f"{where}: {dotted} is missing, or has too few values.")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if dotted in ("mean", "std") and problem["type"] == "less_than_equal":
        reason = "it is on a scale of 0 to 1, so divide by 255"
    if isinstance(problem["input"], dict | list):
        return UsageError(f"{where}: {dotted} is wrong: {reason}.")
    return UsageError(f"{where}: {dotted} cannot be {quoted(problem['input'])}: {reason}.")


def _main_problem(problems: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    for problem in problems:
        if problem["type"] == "extra_forbidden":  # an unknown key explains the rest
            return problem
    first_field = problems[0]["loc"][:1]
    of_first_field = [problem for problem in problems if problem["loc"][:1] == first_field]
    return of_first_field[-1]  # of a union's complaints, the last is about the form that was given
