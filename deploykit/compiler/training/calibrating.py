"""Takes a captured model to a calibrated simulation, which is where PTQ ends and PACT begins."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.export import ExportedProgram

from deploykit.common.bundle.manifest import TABLE_FILE
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import shipped_table
from deploykit.common.config.schema import Recipe
from deploykit.compiler.graphs.capture import capture
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import width_rules
from deploykit.compiler.quant.procedure import CalibrationInputs, run_calibration
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.table import CalibrationTable, Subject, apply_table, read_table
from deploykit.compiler.training.data import FittingData
from deploykit.errors import UsageError

log = logging.getLogger(__name__)


def find_table(path: Path | None, subject: Subject) -> CalibrationTable | None:
    """Reads the calibration table at `path`: a file, a bundle that holds one, or the name of a shipped table."""
    if path is None:
        return None
    if not path.is_file():
        path = shipped_table(str(path)) or path
    if path.is_dir():
        bundle = Bundle.open(path)
        if TABLE_FILE not in bundle.manifest.files:
            raise UsageError(f"The bundle {path} is not int8, so it has no calibration table.")
        path = bundle.file(TABLE_FILE)
    return read_table(path, subject)


def calibrated_simulation(
    recipe: Recipe,
    model: PreparedModel,
    data: FittingData,
    table: CalibrationTable | None,
    device: torch.device,
    program: ExportedProgram | None = None,
) -> tuple[Simulation, CalibrationTable]:
    """Sets every threshold, from a saved `table` or else by calibrating. Also returns the table that it matches.

    The model is captured here, unless that `program` is given.
    """
    simulation = Simulation(program or capture(model.network, model.spec), model.objective, width_rules(recipe))
    simulation.move(device)
    if table:
        apply_table(simulation, table, recipe.target)
        return simulation, table

    def first(count: int) -> Iterator[Tensor]:
        return model.reader.in_order(data.fit.subset(range(count)), model.batch_size)

    if data.generated:
        inputs = CalibrationInputs("generated", min(len(data.fit), recipe.calibration.generated_images), first)
        log.info("Calibrating on %d generated images.", inputs.count)
    else:
        inputs = CalibrationInputs("files", min(len(data.fit), recipe.calibration.images), first)
        log.info("Calibrating on %d inputs of %s.", inputs.count, data.fit.path)
    return simulation, run_calibration(simulation, inputs, recipe.target, model.origin.name, model.subject)
