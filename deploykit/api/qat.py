"""`deploykit.prepare_qat`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from deploykit.api.arguments import Settings, StrPath, keywords_of, recipe_and_objects
from deploykit.api.qat_export import qat_module_in
from deploykit.common.config.sections import WeightSettings
from deploykit.common.core.precision import Target
from deploykit.common.datasets.python_data import Data
from deploykit.compiler.graphs.capture import capture
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.defaults import FEWEST_BITS_FOR_FROZEN_NORMS
from deploykit.compiler.planning.plan import plan_export
from deploykit.compiler.planning.training_checkpoints import RunHeader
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

    Args:
        model: A module, which is left as it is, or a name.
        data: Inputs to calibrate on, in any form that `export` takes. Usually your training DataLoader.
        bits: The width of weights and activations, from 2 to 8. The first and last layers stay at 8.
        target: Whose number grid is fitted: `cpu` (the default) or `gpu`.
        keep_float: Regular expressions of layers that are not quantized.
        freeze_norms: Keep batch norm's statistics as they are, also in training mode. That is the default from
            4 bits up. With fewer, rounding changes the statistics so much that they must be learned again.
        transform, input_size, mean, std: The preprocessing, where neither the model nor the tensors of `data` tell it.
        device: Where calibration runs. The result is on the device of the module that was given.
        recipe, set, **fields: As for `export`, which keeps them.

    Returns:
        A `torch.nn.Module` that takes the normalised batches that the model takes, and returns the output that is
        exported. A detector or a segmenter returns that as its float model does.
        The parameters are new, and include the quantizers' thresholds.

    Raises:
        UsageError: An argument is wrong, or does not fit the model.
        ModelError: The model cannot be captured, or has no layer to quantize.
        UnavailableError: The device, or a library that the model needs, cannot be used here.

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
    built, given = recipe_and_objects(keywords)
    plan = plan_export(built, given)
    if plan.quantization.method != "pact" or (plan.trained and plan.trained.is_pact):
        raise UsageError(
            f"prepare_qat starts PACT from float weights; leave out {flag('quant')}, and any PACT checkpoint."
        )
    with seeded(plan.seed), torch.inference_mode(False):
        prepared = prepare_model(plan)
        table = find_table(plan.quantization.table, prepared.subject)
        fitting = fitting_data(plan.data, prepared)
        fitting = fitting or generated_data(plan.data, prepared.spec, prepared.preprocessing, prepared.sampling)
        program = capture(prepared.network, prepared.spec)
        where = torch_device(plan.device)
        simulation, table = calibrated_simulation(plan.quantization, prepared, program, fitting, table, where)

        header = RunHeader(
            recipe=plan.record,
            input=prepared.spec,
            preprocessing=prepared.preprocessing,
            classes=prepared.classes,
            processes=1,
            steps_per_epoch=0,
            table=table,
        )
        if given.model is not None:  # the export starts from our own copy, in which the checkpoints are loaded
            given = replace(given, model=prepared.as_given)
            header = header.model_copy(update={"recipe": plan.record.model_copy(update=dict(WeightSettings()))})
        if freeze_norms is None:
            freeze_norms = plan.record.fewest_bits >= FEWEST_BITS_FOR_FROZEN_NORMS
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
