"""Takes a captured network to a calibrated, and perhaps trained, simulation."""

import logging
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from deploykit.bundle.manifest import Quantization
from deploykit.core.precision import Target
from deploykit.datasets.dataset import Dataset
from deploykit.errors import ModelError, UsageError, first_line
from deploykit.preparing.data import fitting_data, generated_data
from deploykit.preparing.model import PreparedModel, start_quantizing
from deploykit.preparing.torch_devices import torch_device
from deploykit.preparing.training_checkpoints import TrainingCheckpoint
from deploykit.quant.simulation import Simulation
from deploykit.quant.table import CalibrationTable, read_table, thresholds_of
from deploykit.quant.widths import Widths
from deploykit.training.evaluation import evaluate
from deploykit.training.monitor import Curves
from deploykit.training.setup import FromNormalised, make_loader
from deploykit.training.train import run_pact
from deploykit.training.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized:
    simulation: Simulation
    table: CalibrationTable
    record: Quantization
    curves: Curves


class Quantizing:
    """Opening one reads the table and the data, so that a mistake in them is found before the slow steps."""

    def __init__(self, start: PreparedModel, trained: TrainingCheckpoint | None) -> None:
        self.start, recipe = start, start.recipe
        self.world = World(torch_device(recipe.device))
        self.table = read_table(recipe.calib, start.subject) if recipe.calib else None
        self.student = trained.state if trained and trained.header.table else None
        if trained and trained.header.table:
            self.table = trained.header.table
            if self.table.subject != start.subject:
                raise UsageError(
                    "The PACT checkpoint started from other weights or preprocessing; give those weights as a "
                    "--checkpoint before it, and leave its preprocessing as it was."
                )
        own_data = fitting_data(recipe, start.classes, clips=start.spec.frames is not None)
        self.data = own_data or generated_data(recipe, start.spec, start.preprocessing)
        self.trains = recipe.quant == "pact" and self.student is None
        self.loader = make_loader(recipe, self.data, start.reader, self.world) if self.trains else None

    def run(self, program: ExportedProgram) -> Quantized:
        """The result is on the CPU."""
        recipe, generated = self.start.recipe, self.data.generated
        simulation = Simulation(program, recipe)
        simulation.move(self.world.device)
        table = start_quantizing(simulation, self.start, self.data, self.table)
        origin = "table" if self.table and self.student is None else table.data
        learned, curves = "nothing", Curves()
        if self.student is not None:
            try:
                simulation.load_state_dict(self.student)
            except RuntimeError as error:
                raise ModelError(f"The PACT checkpoint does not fit this network: {first_line(error)}.") from error
            learned = "thresholds and weights"
        elif self.loader:
            aim = "thresholds" if generated else "thresholds and weights"
            log.info("Learning %s with PACT on %s.", aim, simulation.device)
            improved, curves = run_pact(simulation, self.start, self.data, self.loader, table, self.world)
            if improved:
                learned = aim
                if generated:  # a table goes with the original weights, so it cannot hold what was learned with others
                    table = table.model_copy(update={"thresholds": thresholds_of(simulation)})
        simulation.move(torch.device("cpu"))
        bits = {name: tuple(widths) for name, widths in simulation.widths.items() if widths != Widths()}
        fields = {"method": recipe.quant, "target": recipe.target, "data": origin, "learned": learned, "bits": bits}
        return Quantized(simulation, table, Quantization.model_validate(fields), curves)


def simulated_top1(simulation: Simulation, start: PreparedModel, data: Dataset, target: Target) -> float | None:
    simulation.use(target)
    network = FromNormalised(simulation, start.spec, start.preprocessing)
    return evaluate(network, None, data, start.reader, "softmax", World(simulation.device), start.spec.max_batch).top1
