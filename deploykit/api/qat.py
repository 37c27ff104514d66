"""`deploykit.prepare_qat`, and how `export` takes its module: as a PACT checkpoint that was never written to a file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from deploykit.api.arguments import Settings, StrPath, keywords_of, recipe_and_objects
from deploykit.common.config.schema import Recipe
from deploykit.common.config.sections import WeightSettings
from deploykit.common.config.traits import Trait, fields_with
from deploykit.common.core.precision import Target
from deploykit.common.core.schema import Spec
from deploykit.common.datasets.python_data import Data
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.defaults import FEWEST_BITS_FOR_FROZEN_NORMS
from deploykit.compiler.planning.plan import Given, plan_export
from deploykit.compiler.planning.training_checkpoints import RunHeader, TrainingCheckpoint
from deploykit.compiler.quant.layer import Layer, Norm
from deploykit.compiler.sources.loading import bare_module
from deploykit.compiler.sources.source import Transform
from deploykit.compiler.training.calibrating import calibrated_simulation, find_table
from deploykit.compiler.training.data import fitting_data, generated_data
from deploykit.compiler.training.devices import torch_device
from deploykit.compiler.training.qat_module import QatModule, QatOrigin
from deploykit.compiler.training.seeding import seeded
from deploykit.errors import UsageError
from deploykit.spelling import flag

_SETTLED = (
    *fields_with(Trait.QUANTIZER, Recipe),
    *WeightSettings.model_fields,
    *fields_with(Trait.FIXED_BY_QAT, Recipe),
)
_RESIZES = fields_with(Trait.RESIZE, Recipe)


def prepare_qat(
    model: str | nn.Module,
    *,
    data: Data | None = None,
    bits: int | None = None,
    target: Target | None = None,
    keep_float: str | Sequence[str] | None = None,
    freeze_norms: bool | None = None,
    transform: str | Transform | None = None,
    input_size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    device: str | None = None,
    recipe: StrPath | None = None,
    set: Settings = (),
    **fields: Any,
) -> QatModule:
    """Adds calibrated PACT quantizers to a copy of a model, to train in your own loop and then give to `export`.

    The keywords that are not listed here are those of `export`, which keeps them.

    Args:
        data: Inputs to calibrate on, usually your training DataLoader.
        bits: The width of weights and activations, from 2 to 8. The first and last layers stay at 8.
        keep_float: Regular expressions of layers that are not quantized.
        freeze_norms: Keep batch norm's statistics, also in training mode. That is the default from 4 bits up; with
            fewer, rounding changes them so much that they must be learned again.
        device: Where calibration runs. The result is on the device of `model`.

    Returns:
        A module that takes the model's normalised batches, and returns the output that is exported. A detector or a
        segmenter returns that as its float model does.

    Example:
        >>> model = prepare_qat(model, data=loader, bits=4)
        >>> optimizer = torch.optim.Adam(model.parameters(), 1e-4)  # after prepare_qat: the parameters are new
        >>> ...
        >>> export(model, val=val_loader, out="bundle")
    """
    keywords = {"quant": "pact"} | keywords_of(locals())
    keywords.pop("freeze_norms", None)
    if qat_module_in(model) is not None:
        raise UsageError("This module has its quantizers already; give prepare_qat the float one.")
    plan = plan_export(*recipe_and_objects(keywords))
    resolved, given = plan.recipe, plan.given
    if resolved.quant != "pact" or (plan.trained and plan.trained.is_pact):
        raise UsageError(
            f"prepare_qat starts PACT from float weights; leave out {flag('quant')}, and any PACT checkpoint."
        )
    with seeded(resolved.seed), torch.inference_mode(False):
        prepared = prepare_model(plan)
        table = find_table(resolved.calib, prepared.subject)
        fitting = fitting_data(plan, prepared) or generated_data(plan, prepared)
        simulation, table = calibrated_simulation(resolved, prepared, fitting, table, torch_device(resolved.device))

        header = RunHeader(
            recipe=resolved,
            input=prepared.spec,
            preprocessing=prepared.preprocessing,
            classes=prepared.classes,
            processes=1,
            steps_per_epoch=0,
            table=table,
        )
        if given.model is not None:  # the export starts from our own copy, in which the checkpoints are loaded
            given = replace(given, model=prepared.as_given)
            header = header.model_copy(update={"recipe": resolved.model_copy(update=dict(WeightSettings()))})
        if freeze_norms is None:
            freeze_norms = resolved.fewest_bits >= FEWEST_BITS_FOR_FROZEN_NORMS
        trainable = QatModule(simulation, prepared, QatOrigin(header, given), freeze_norms)
    return _placed_like(trainable, model)


def _placed_like(trainable: QatModule, model: str | nn.Module) -> QatModule:
    """Gives it the device and the mode of the user's module."""
    if isinstance(model, str):
        return trainable.cpu().train()
    _freeze_like(trainable, model)
    return trainable.to(next((each.device for each in model.parameters()), "cpu")).train(model.training)


def _freeze_like(trainable: QatModule, model: nn.Module) -> None:
    """Freezes each layer and norm whose weight is frozen in the user's module."""
    frozen = {name for name, parameter in bare_module(model).named_parameters() if not parameter.requires_grad}
    for module in trainable.modules():
        if isinstance(module, Layer | Norm) and f"{module.name.partition('#')[0]}.weight" in frozen:
            module.weight.requires_grad_(False)
            module.bias.requires_grad_(False)
    for name, parameter in trainable.simulation.body.named_parameters():  # such as a transformer's layer norms
        if name.removeprefix("model.") in frozen:
            parameter.requires_grad_(False)


def qat_module_in(model: object) -> QatModule | None:
    """Returns the module if `prepare_qat` made it, also from inside DDP or torch.compile."""
    if not isinstance(model, nn.Module):
        return None
    module = bare_module(model)
    if isinstance(module, QatModule):
        return module
    for name, part in module.named_modules():
        if isinstance(part, QatModule):
            raise UsageError(f"Only the part {name!r} of this module came from prepare_qat; give that part alone.")
    return None


def recipe_and_objects_of_qat(module: QatModule, keywords: Mapping[str, Any]) -> tuple[Recipe, Given]:
    """Lays the keywords of `export` over those of `prepare_qat`."""
    header, before = module.origin.header, module.origin.given
    asked, given = recipe_and_objects({**keywords, "model": None})
    changes = _changes(header.recipe, asked)
    for name in _SETTLED:
        settled = getattr(header.recipe, name)
        if changes.get(name, settled) != settled:
            raise UsageError(f"The module was prepared with {name}={settled!r}; give any other to prepare_qat.")
    if changes.keys() & _RESIZES:
        changes = dict.fromkeys(_RESIZES) | changes
    given = replace(
        given,
        model=before.model,
        transform=given.transform if "transform" in changes else given.transform or before.transform,
        data=given.data if "data" in changes else before.data,
        val=given.val if "val" in changes else before.val,
        trained=TrainingCheckpoint(header, module.trained_state(), progress=None),
    )
    return header.recipe.model_copy(update=changes), given


def _changes(before: Spec, asked: Spec) -> dict[str, Any]:
    """Returns the fields that were given in `asked`. A section, such as `gate`, keeps its other fields of `before`."""
    changes = {}
    for name in asked.model_fields_set:
        old, new = getattr(before, name), getattr(asked, name)
        if isinstance(old, Spec):
            new = old.model_copy(update=_changes(old, new))
        changes[name] = new
    return changes
