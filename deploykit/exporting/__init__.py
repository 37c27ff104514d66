"""From a recipe to a bundle."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from deploykit.checks.own_metric import MetricFunction
from deploykit.config.recipes import build_recipe
from deploykit.errors import UsageError
from deploykit.exporting.steps import run_export


def export(
    model: str | nn.Module | None = None,
    *,
    recipe: str | os.PathLike[str] | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    metric: MetricFunction | None = None,
    **flags: Any,
) -> Path:
    """Writes a checked bundle and returns its path.

    Args:
        model: A name, as on the command line, or a module, which is copied and left as it is.
        recipe: The name or the file of a recipe, which the other arguments override.
        set: Any fields of the recipe, as `["train.steps=100"]` or `{"train.steps": 100}`. They override the flags.
        metric: A function of the labels and the scores, like those of scikit-learn, for which higher is better. The
            accuracy gate then also asks that the engine keeps it.
        **flags: Every flag of `deploykit export`: `quant="pact"`, `data="photos/"`, `out="bundle"`. `transform` may
            be your evaluation transform itself, from a PIL image to a tensor; the front ends are then checked against
            it. A torchvision or albumentations pipeline also gives the size, resize, crop, padding, mean and deviation.

    Raises:
        UsageError: An argument is wrong, or does not fit the model.
        ModelError: The model or its weights cannot be loaded or captured.
        GateError: A stage check or the accuracy gate failed. A bundle that was there before is left in place.
    """
    if not isinstance(model, str | nn.Module | None):
        raise UsageError(f"The model must be a name or a torch.nn.Module, not a {type(model).__name__}.")
    module, name = (model, None) if isinstance(model, nn.Module) else (None, model)
    transform = flags.pop("transform") if callable(flags.get("transform")) else None
    return run_export(build_recipe(recipe, {**flags, "model": name}, set), module, transform, metric)
