"""Builds one validated recipe from a file, flags and `--set`, each overriding the one before."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from deploykit.config.document import Document, Key, Place, one_value, read_document, read_setting
from deploykit.config.schema import Recipe
from deploykit.errors import UsageError, did_you_mean, quoted
from deploykit.host.locations import shipped

_PATH_FIELDS = ("labels", "data", "val", "calib", "checkpoint", "teacher")


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("recipes").glob("*.yaml"))}


def shipped_table(name: str) -> Path | None:
    return next((path for path in shipped("calib").glob("*.json") if path.stem == name), None)


def find_recipe(name_or_file: str | os.PathLike[str]) -> Path:
    if Path(name_or_file).is_file():
        return Path(name_or_file)
    name, known = os.fspath(name_or_file), shipped_recipes()
    if name not in known:
        raise UsageError(f"There is no recipe file or shipped recipe {name!r}{did_you_mean(name, known)}.")
    return known[name]


def build_recipe(
    base: str | os.PathLike[str] | None = None,
    flags: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | Sequence[str] = (),
) -> Recipe:
    """A flag of None counts as not given."""
    document = Document() if base is None else _anchored(read_document(find_recipe(base)))
    if document.values.get("allow_pickle"):
        where = document.place_of(("allow_pickle",)).text
        raise UsageError(f"{where}: a file cannot grant allow_pickle; pass --allow-pickle yourself.")
    given = {name: value for name, value in (flags or {}).items() if value is not None}
    document.override(Document(given, {(name,): Place(f"--{name.replace('_', '-')}") for name in given}))
    for setting in [settings] if isinstance(settings, str) else settings:
        document.override(
            one_value(setting, settings[setting]) if isinstance(settings, Mapping) else read_setting(setting)
        )
    try:
        return Recipe.model_validate(document.values)
    except ValidationError as error:
        raise _explained(error, document) from error


def _anchored(document: Document) -> Document:
    """Makes each path in a recipe relative to the file that it was written in."""

    def anchor(value: Any, key: Key) -> Any:
        if isinstance(value, list):
            return [anchor(item, (*key, position)) for position, item in enumerate(value)]
        folder = document.place_of(key).folder
        if not isinstance(value, str) or "://" in value or folder is None:
            return value
        return str(folder / Path(value).expanduser())

    def anchor_fields(values: Any, at: Key) -> None:
        if not isinstance(values, dict):
            return
        for name, value in values.items():
            is_names = name == "labels" and isinstance(value, list)
            is_shipped = (name == "calib" and shipped_table(str(value))) or (name == "teacher" and str(value) in known)
            is_dataset = name in ("data", "val") and re.fullmatch(r"\w{2,}:\w+", str(value))  # as in cifar10:train
            is_path = name in _PATH_FIELDS or (name in ("model", "transform") and ".py:" in str(value))
            if is_path and not (is_names or is_shipped or is_dataset or isinstance(value, dict)):
                values[name] = anchor(value, (*at, name))
            elif name in ("train", "teacher"):
                anchor_fields(value, (*at, name))
            elif name == "mix" and isinstance(value, list):
                for position, part in enumerate(value):
                    anchor_fields(part, (*at, name, position))

    known = shipped_recipes()
    anchor_fields(document.values, ())
    return document


def _explained(error: ValidationError, document: Document) -> UsageError:
    problems = error.errors()
    # An unknown key explains the rest. Of a union's complaints, the last is about the form that was given.
    problem = next((problem for problem in problems if problem["type"] == "extra_forbidden"), None)
    problem = problem or [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]][-1]
    known = list(_dotted_keys(Recipe))
    key = problem["loc"]
    where = document.place_of(key).text
    dotted = ".".join(part for part in key if isinstance(part, str))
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
    value = "is wrong" if isinstance(problem["input"], dict | list) else f"cannot be {quoted(problem['input'])}"
    return UsageError(f"{where}: {dotted} {value}: {reason}.")


def _dotted_keys(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        for section in _sections(field.annotation):
            yield from (f"{name}.{inner}" for inner in _dotted_keys(section))


def _sections(kind: Any) -> Iterator[type[BaseModel]]:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        yield kind
    for inner in get_args(kind):
        yield from _sections(inner)
