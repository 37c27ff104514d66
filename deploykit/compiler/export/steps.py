"""An export, step by step. Whatever can be refused is refused before the slow steps."""

import logging
from pathlib import Path

from deploykit.common.bundle.manifest import REPORT_FILE
from deploykit.common.bundle.writer import staged
from deploykit.common.config.schema import Recipe
from deploykit.compiler.export.acceleration import accelerate
from deploykit.compiler.export.inputs import open_inputs
from deploykit.compiler.export.precisions import choose_precisions
from deploykit.compiler.export.proving import check_stages, measure_accuracy
from deploykit.compiler.export.quantizing import prepare_quantizing, quantize
from deploykit.compiler.export.repair import repaired
from deploykit.compiler.export.sealing import seal
from deploykit.compiler.export.writing import write_float_graphs, write_int8_graphs
from deploykit.compiler.graphs.capture import capture
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.given import NOTHING, Given
from deploykit.compiler.planning.plan import plan_export
from deploykit.compiler.training.devices import torch_device
from deploykit.compiler.training.seeding import seeded

log = logging.getLogger(__name__)


def run_export(recipe: Recipe, given: Given = NOTHING) -> Path:
    """Writes a checked bundle and returns its path. Raises GateError, and replaces nothing, if a check fails."""
    device = torch_device(recipe.device)
    plan = plan_export(recipe, given)
    with staged(plan.out) as staging, seeded(plan.seed):
        model = prepare_model(plan)
        inputs = open_inputs(plan, model)
        quantizing = prepare_quantizing(plan, model, inputs, device)

        log.info("Capturing, and writing the float graphs.")
        program = capture(model.network, model.spec)
        draft = write_float_graphs(staging.folder, plan, model, inputs, program)
        if quantizing:
            draft = write_int8_graphs(draft, quantize(quantizing, program))

        draft = repaired(measure_accuracy(check_stages(draft)))
        if plan.search_minutes:
            draft = accelerate(draft)
        seal(choose_precisions(draft), staging.failed_report)
    log.info("Wrote %s. Its report is %s.", plan.out, plan.out / REPORT_FILE)
    return plan.out
