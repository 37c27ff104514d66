"""Takes a captured network to a calibrated, and perhaps trained, simulation."""

import logging
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from deploykit.common.bundle.manifest import Learned, Quantization
from deploykit.common.core.curves import Curves
from deploykit.compiler.export.inputs import ExportInputs
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import Plan, QuantizationPlan
from deploykit.compiler.planning.training_checkpoints import RunHeader
from deploykit.compiler.quant.sensitivity import Profile, profile
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.table import CalibrationTable, thresholds_of
from deploykit.compiler.quant.template import export_template
from deploykit.compiler.quant.widths import Widths
from deploykit.compiler.training.calibrating import calibrated_simulation, find_table
from deploykit.compiler.training.data import FittingData
from deploykit.errors import ModelError, UsageError, first_line
from deploykit.spelling import flag

if TYPE_CHECKING:
    from deploykit.compiler.training.in_export import PactRun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantizing:
    """All that quantizing needs, read and checked before the model is captured."""

    plan: QuantizationPlan
    model: PreparedModel
    data: FittingData
    device: torch.device
    table: CalibrationTable | None
    """Thresholds that take the place of calibration."""
    trained_state: dict[str, torch.Tensor] | None = None
    """The student of a PACT checkpoint, which takes the place of training."""
    pact: "PactRun | None" = None


@dataclass(frozen=True)
class Quantized:
    simulation: Simulation
    """It is on the CPU."""
    template: ir.Model
    table: CalibrationTable
    record: Quantization
    profile: Profile
    curves: Curves


def prepare_quantizing(
    plan: Plan, model: PreparedModel, inputs: ExportInputs, device: torch.device
) -> Quantizing | None:
    """None unless the export is int8."""
    data = inputs.fitting
    if data is None:
        return None
    table = find_table(plan.quantization.table, model.subject)
    if plan.trained and plan.trained.header.table:
        if plan.given.trained:
            _check_same_tensors(plan.trained.header, model)
        elif plan.trained.header.table.subject != model.subject:
            raise UsageError(
                "The PACT checkpoint started from other weights or preprocessing; give those weights as a "
                f"{flag('checkpoint')} before it, and leave its preprocessing as it was."
            )
        return Quantizing(plan.quantization, model, data, device, plan.trained.header.table, plan.trained.state)
    if plan.quantization.method == "ptq":
        return Quantizing(plan.quantization, model, data, device, table)

    from deploykit.compiler.training.in_export import PactRun  # no other export needs the training code

    return Quantizing(plan.quantization, model, data, device, table, pact=PactRun(plan, model, data, device))


def _check_same_tensors(trained: RunHeader, model: PreparedModel) -> None:
    """A module that trained in the user's loop saw only tensors, so the way from a file to them may still be chosen."""
    assert trained.table is not None
    if trained.table.subject.weights_sha256 != model.origin.weights_sha256:
        raise UsageError("The float weights that prepare_qat loaded have changed since; put their file back.")
    before, now = trained.preprocessing, model.preprocessing
    is_same = (trained.input.shape, before.channel_order) == (model.spec.shape, now.channel_order)
    if not is_same or not np.allclose([before.mean, before.std], [now.mean, now.std], atol=1e-4):
        raise UsageError(
            f"The module was prepared for inputs of shape {trained.input.shape}, with mean {before.mean} and std "
            f"{before.std} in {before.channel_order} order; give any other settings to prepare_qat."
        )


def quantize(quantizing: Quantizing, program: ExportedProgram) -> Quantized:
    plan, model, data = quantizing.plan, quantizing.model, quantizing.data
    simulation, table = calibrated_simulation(plan, model, program, data, quantizing.table, quantizing.device)
    learned, curves = _learn(quantizing, simulation, table)
    if learned == "thresholds":  # a table goes with the original weights, so it holds only what was learned on them
        table = table.model_copy(update={"thresholds": thresholds_of(simulation)})
    simulation.move(torch.device("cpu"))

    reuses_a_table = quantizing.table is not None and quantizing.trained_state is None
    record = Quantization(
        method=plan.method,
        target=plan.target,
        data="table" if reuses_a_table else table.data,
        learned=learned,
        bits={name: (own.weights, own.activations) for name, own in simulation.widths.items() if own != Widths()},
    )
    first_batch = islice(model.reader.in_order(data.fit, model.batch_size), 1)
    sensitivity = profile(simulation, first_batch, plan.target)
    log.info("Writing the int8 graphs.")
    return Quantized(simulation, export_template(simulation, model.spec), table, record, sensitivity, curves)


def _learn(quantizing: Quantizing, simulation: Simulation, table: CalibrationTable) -> tuple[Learned, Curves]:
    if quantizing.trained_state is not None:
        try:
            simulation.load_state_dict(quantizing.trained_state)
        except RuntimeError as error:
            raise ModelError(f"The PACT checkpoint does not fit this network: {first_line(error)}.") from error
        return "thresholds and weights", {}
    if quantizing.pact is None:
        return "nothing", {}
    aim: Learned = "thresholds" if quantizing.data.generated else "thresholds and weights"
    log.info("Learning %s with PACT on %s.", aim, simulation.device)
    result = quantizing.pact.train(simulation, table)
    return aim if result.beat_its_start else "nothing", result.curves
