"""Takes a captured network to a calibrated, and perhaps trained, simulation."""

import logging
from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from deploykit.common.bundle.manifest import Learned, Quantization
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.planning.training_checkpoints import Curves, RunHeader
from deploykit.compiler.quant.sensitivity import Profile, profile
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.table import CalibrationTable, thresholds_of
from deploykit.compiler.quant.template import export_template
from deploykit.compiler.quant.widths import Widths
from deploykit.compiler.training.calibrating import calibrated_simulation, find_table
from deploykit.compiler.training.data import FittingData
from deploykit.errors import ModelError, UsageError, first_line
from deploykit.spelling import flag

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized:
    simulation: Simulation
    """It is on the CPU."""
    template: ir.Model
    table: CalibrationTable
    record: Quantization
    profile: Profile
    curves: Curves


class Quantizing:
    """Quantizes an export's model. Making one reads and checks all that it needs, before the model is captured."""

    def __init__(self, plan: Plan, model: PreparedModel, data: FittingData, device: torch.device) -> None:
        self._recipe, self._model, self._data, self._device = plan.recipe, model, data, device
        self._table = find_table(plan.recipe.calib, model.subject)
        self._student = self._pact = None
        if plan.trained and plan.trained.is_pact:  # its student takes the place of calibration and training
            _check_same_start(plan.trained.header, model, is_from_own_loop=plan.given.trained is not None)
            self._table, self._student = plan.trained.header.table, plan.trained.state
        elif plan.recipe.quant == "pact":
            from deploykit.compiler.training.in_export import PactRun  # no other export needs the training code

            self._pact = PactRun(plan, model, data, device)

    def run(self, program: ExportedProgram) -> Quantized:
        """Calibrates a simulation of the program, trains it if that is asked for, and exports it with markers."""
        recipe, model, data = self._recipe, self._model, self._data
        simulation, table = calibrated_simulation(recipe, model, data, self._table, self._device, program)
        learned, curves = self._learn(simulation, table)
        if learned == "thresholds":  # a table goes with the original weights, so it holds only what was learned on them
            table = table.model_copy(update={"thresholds": thresholds_of(simulation)})
        simulation.move(torch.device("cpu"))

        record = Quantization(
            method=recipe.quant,
            target=recipe.target,
            data="table" if self._table and self._student is None else table.data,
            learned=learned,
            bits={name: (own.weights, own.activations) for name, own in simulation.widths.items() if own != Widths()},
        )
        sensitivity = profile(simulation, islice(model.reader.in_order(data.fit, model.batch_size), 1), recipe.target)
        log.info("Writing the int8 graphs.")
        return Quantized(simulation, export_template(simulation, model.spec), table, record, sensitivity, curves)

    def _learn(self, simulation: Simulation, table: CalibrationTable) -> tuple[Learned, Curves]:
        if self._student is not None:
            try:
                simulation.load_state_dict(self._student)
            except RuntimeError as error:
                raise ModelError(f"The PACT checkpoint does not fit this network: {first_line(error)}.") from error
            return "thresholds and weights", {}
        if self._pact is None:
            return "nothing", {}
        aim: Learned = "thresholds" if self._data.generated else "thresholds and weights"
        log.info("Learning %s with PACT on %s.", aim, simulation.device)
        trainer = self._pact.train(simulation, table)
        return aim if trainer.best_step else "nothing", trainer.curves


def _check_same_start(trained: RunHeader, model: PreparedModel, is_from_own_loop: bool) -> None:
    """Refuses a student that started from other weights, or saw other inputs.

    A module that trained in the user's own loop saw only tensors, so the way from a file to them may still be chosen.
    """
    assert trained.table is not None
    if not is_from_own_loop and trained.table.subject != model.subject:
        raise UsageError(
            "The PACT checkpoint started from other weights or preprocessing; give those weights as a "
            f"{flag('checkpoint')} before it, and leave its preprocessing as it was."
        )
    if trained.table.subject.weights_sha256 != model.origin.weights_sha256:
        raise UsageError("The float weights that prepare_qat loaded have changed since; put their file back.")
    before, now = trained.preprocessing, model.preprocessing
    is_same = (trained.input.shape, before.channel_order) == (model.spec.shape, now.channel_order)
    if is_from_own_loop and not (is_same and np.allclose([before.mean, before.std], [now.mean, now.std], atol=1e-4)):
        raise UsageError(
            f"The module was prepared for inputs of shape {trained.input.shape}, with mean {before.mean} and std "
            f"{before.std} in {before.channel_order} order; give any other settings to prepare_qat."
        )
