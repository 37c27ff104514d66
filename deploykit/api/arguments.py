"""Sorts the keywords of `export`, `train` and `prepare_qat` into a recipe and the objects that it cannot hold."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torch import nn

from deploykit.api.data import python_data
from deploykit.common.config.recipes import build_recipe
from deploykit.common.config.schema import Recipe
from deploykit.common.datasets.python_data import name_of_data
from deploykit.compiler.planning.plan import Given
from deploykit.errors import UsageError
from deploykit.spelling import flag

StrPath: TypeAlias = str | os.PathLike[str]
Settings: TypeAlias = Mapping[str, Any] | Sequence[str]
"""Any fields of a recipe, as `{"train.steps": 100}` or `["train.steps=100"]`."""

_ENOUGH_TO_CALIBRATE = 2000


def keywords_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens a function's `locals()`, whose `fields` holds the keywords that have no parameter of their own."""
    named = dict(arguments)
    fields = named.pop("fields")
    return {name: value for name, value in (named | fields).items() if value is not None}


def recipe_and_objects(keywords: Mapping[str, Any], trains: bool = False) -> tuple[Recipe, Given]:
    """Splits keywords into a recipe and objects. `trains` says that all of `data` is needed, whatever the recipe."""
    flags = dict(keywords)
    base, settings, metric = flags.pop("recipe", None), flags.pop("set", ()), flags.pop("metric", None)
    if not isinstance(base, str | os.PathLike | None):
        raise UsageError(f"{flag('recipe')} must be a name or a file, not a {type(base).__name__}.")
    flags |= {name: os.fspath(flags[name]) for name in ("model", "student") if isinstance(flags.get(name), os.PathLike)}
    if not isinstance(flags.get("model"), str | nn.Module | None):
        raise UsageError(
            f"The model must be a name, a file or a torch.nn.Module, not a {type(flags['model']).__name__}."
        )
    module = flags.pop("model") if isinstance(flags.get("model"), nn.Module) else None
    transform = flags.pop("transform") if callable(flags.get("transform")) else None
    data, val = flags.get("data"), flags.get("val")
    flags |= {name: name_of_data(flags[name]) for name in ("data", "val") if name in flags}
    recipe = build_recipe(base, flags, settings)

    most = None
    if not (trains or recipe.accelerate or recipe.student or recipe.train.model_fields_set):
        most = max(_ENOUGH_TO_CALIBRATE, recipe.calibration.images + recipe.calibration.held_out)
    if data is not None:
        data = python_data(data, "data", most)
    if val is not None:
        val = python_data(val, "val")
    return recipe, Given(module, transform, data, val, metric)
