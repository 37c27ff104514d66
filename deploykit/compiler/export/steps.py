"""An export, step by step. Whatever can be refused is refused before the slow steps."""

import logging
from pathlib import Path

from deploykit.common.bundle.manifest import REPORT_FILE
from deploykit.common.bundle.writer import staged
from deploykit.common.config.schema import Recipe
from deploykit.compiler.export.acceleration import accelerate
from deploykit.compiler.export.checking import check_stages, conclude, measure_accuracy, with_simulated_top1
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.inputs import open_inputs
from deploykit.compiler.export.precisions import choose_precisions, with_speed
from deploykit.compiler.export.quantizing import Quantized, Quantizing
from deploykit.compiler.export.repair import repair_accuracy
from deploykit.compiler.export.sealing import seal
from deploykit.compiler.export.writing import write_float_graphs, write_int8_graphs
from deploykit.compiler.graphs.capture import capture
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import NOTHING, Given, plan_export
from deploykit.compiler.training.devices import torch_device
from deploykit.compiler.training.seeding import seeded

log = logging.getLogger(__name__)


def run_export(recipe: Recipe, given: Given = NOTHING) -> Path:
    """Writes a checked bundle and returns its path. Raises GateError, and replaces nothing, if a check fails."""
    device = torch_device(recipe.device)
    plan = plan_export(recipe, given)
    with staged(recipe.out) as staging, seeded(recipe.seed):
        model = prepare_model(plan)
        inputs = open_inputs(plan, model)
        quantizing = Quantizing(plan, model, inputs.fitting, device) if inputs.fitting else None

        log.info("Capturing, and writing the float graphs.")
        program = capture(model.network, model.spec)
        draft = write_float_graphs(staging.folder, plan, model, inputs, program)
        if quantizing:
            _finish_in_int8(draft, quantizing.run(program), staging.failed_report)
        else:
            seal(conclude(with_speed(measure_accuracy(check_stages(draft)))), staging.failed_report)
    log.info("Wrote %s. Its report is %s.", recipe.out, recipe.out / REPORT_FILE)
    return recipe.out


def _finish_in_int8(draft: Draft, quantized: Quantized, failed_report: Path) -> None:
    draft = measure_accuracy(check_stages(write_int8_graphs(draft, quantized)))
    draft, repair = repair_accuracy(draft, quantized)
    draft = with_simulated_top1(draft, quantized.simulation)
    draft, search = accelerate(choose_precisions(draft))
    seal(conclude(draft), failed_report, quantized, repair, search)
