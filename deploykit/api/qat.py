"""`deploykit.prepare_qat`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from deploykit.api.arguments import Settings, StrPath, keywords_of, recipe_and_objects
from deploykit.api.qat_export import qat_module_in
from deploykit.config.sections import WeightSettings
from deploykit.core.precision import Target
from deploykit.datasets.python_data import Data
from deploykit.errors import UsageError, naming_keywords
from deploykit.graphs.capture import capture
from deploykit.models.source import Transform
from deploykit.preparing.data import fitting_data, generated_data
from deploykit.preparing.model import prepare_model
from deploykit.preparing.plan import plan_export
from deploykit.preparing.qat_module import QatModule, QatOrigin
from deploykit.preparing.seeding import seeded
from deploykit.preparing.simulation import calibrated_simulation, find_table
from deploykit.preparing.torch_devices import torch_device
from deploykit.preparing.training_checkpoints import RunHeader

log = logging.getLogger(__name__)


@naming_keywords
def prepare_qat(
    model: str | nn.Module,
    *,
    data: Data | None = None,
    bits: int | None = None,
    target: Target | None = None,
    keep_float: str | Sequence[str] | None = None,
    freeze_norms: bool = False,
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
        freeze_norms: Keep batch norm's statistics as they are, also in training mode. This suits small batches
            and short runs.
        transform, input_size, mean, std: The preprocessing, where neither the model nor the tensors of `data` tell it.
        device: Where calibration runs. The result is on the device of the module that was given.
        recipe, set, **fields: As for `export`, which keeps them.

    Returns:
        A `torch.nn.Module` that takes the normalised batches that the model takes, and returns the output that is
        exported. Its parameters are new, and include the quantizers' thresholds.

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
    del keywords["freeze_norms"]
    if qat_module_in(model) is not None:
        raise UsageError("This module has its quantizers already; give prepare_qat the float one.")
    built, given = recipe_and_objects(keywords)
    plan = plan_export(built, given)
    if plan.quantization.method != "pact" or (plan.trained and plan.trained.is_pact):
        raise UsageError("prepare_qat starts PACT from float weights; leave out --quant, and any PACT checkpoint.")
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
            given = replace(given, model=prepared.network.model)
            header = header.model_copy(update={"recipe": plan.record.model_copy(update=dict(WeightSettings()))})
        trainable = QatModule(simulation, prepared, QatOrigin(header, given), freeze_norms)
    return _placed_like(trainable, model)


def _placed_like(trainable: QatModule, model: str | nn.Module) -> QatModule:
    """Gives it the device and the mode of the user's module."""
    if isinstance(model, str):
        return trainable.cpu().train()
    parameters = list(model.parameters())
    if not all(parameter.requires_grad for parameter in parameters):
        log.warning("Some parameters were frozen. The quantized copy has its own, which all train; freeze them anew.")
    return trainable.to(parameters[0].device if parameters else "cpu").train(model.training)
