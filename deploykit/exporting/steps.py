"""An export, step by step. Whatever can be refused is refused before the slow steps."""

import logging
from pathlib import Path

from deploykit.bundle.manifest import REPORT_FILE
from deploykit.bundle.writer import staged
from deploykit.config.schema import Recipe
from deploykit.exporting.acceleration import accelerate
from deploykit.exporting.inputs import open_inputs
from deploykit.exporting.precisions import choose_precisions
from deploykit.exporting.proving import check_stages, measure_accuracy
from deploykit.exporting.quantizing import prepare_quantizing, quantize
from deploykit.exporting.repair import repaired
from deploykit.exporting.sealing import seal
from deploykit.exporting.writing import write_float_graphs, write_int8_graphs
from deploykit.graphs.capture import capture
from deploykit.preparing.given import NOTHING, Given
from deploykit.preparing.model import prepare_model
from deploykit.preparing.plan import plan_export
from deploykit.preparing.seeding import seeded
from deploykit.preparing.torch_devices import torch_device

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
