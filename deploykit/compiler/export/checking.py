"""The steps that measure a draft: each stage against the one before it, then accuracy."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from deploykit.common.bundle.graphs import FULL
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.overlap import record_by_content, unrecorded
from deploykit.common.tasks.base import Decision
from deploykit.common.tasks.evaluation import decide_each
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.inputs import fitted_parts
from deploykit.compiler.export.odd_files import check_odd_files
from deploykit.compiler.export.original_stage import check_original
from deploykit.compiler.quant.simulation import Simulation
from deploykit.errors import UsageError
from deploykit.runtime.checks import gate
from deploykit.runtime.checks.engine_stages import check_engines_of_export, check_simulations
from deploykit.runtime.checks.evidence import Evidence
from deploykit.runtime.checks.pairings import open_reference, open_tested, target_gpu_pairing
from deploykit.runtime.checks.pixel_stages import check_front_ends
from deploykit.runtime.engines.parity import in_order

log = logging.getLogger(__name__)


def check_stages(draft: Draft) -> Draft:
    log.debug("Checking each stage.")
    bundle, device = draft.bundle, draft.device
    fitting = draft.inputs.fitting
    datasets = [draft.inputs.verdict, fitting.fit if fitting and not fitting.generated else None]
    checks = in_order(
        [
            *check_front_ends(bundle, draft.probes, device),
            *check_simulations(draft.manifest, draft.probes[-1], has_data=draft.inputs.verdict is not None),
            *check_original(draft.model, draft.probes),
            *check_engines_of_export(bundle, {FULL: draft.probes}, device),
            *check_odd_files(draft.model, datasets),
        ]
    )
    draft = draft.with_manifest(checks=tuple(checks))
    if not draft.failed_stage:
        for check in checks:
            if check.verdict == "warn" and check.kind != "simulation":
                log.warning("At '%s': %s.", check.stage, check.note)
    return draft


def measure_accuracy(draft: Draft) -> Draft:
    """Runs the accuracy gate, if every stage has passed and there is data for it."""
    data = draft.inputs.verdict
    if draft.failed_stage or data is None:
        return draft
    tested = open_tested(draft.bundle, draft.device)
    if draft.measured:
        measured = gate.measure_again(tested, draft.measured, draft.inputs.metric)
    else:
        reference, inputs = open_reference(draft.bundle, tested), draft.inputs
        seconds = math.inf if draft.plan.val else 60 * draft.plan.gate.minutes
        measured = gate.measure(tested, reference, data, inputs.baseline, inputs.metric, seconds)
    return draft.with_measured(measured)


def conclude(draft: Draft) -> Draft:
    """Gives the verdict on what will ship. Where `val` leaves it undecided, the unlabelled rest of `data` joins in."""
    used = fitted_parts(draft.plan, draft.model, draft.inputs)
    record = record_by_content(used, draft.plan.trained_on)
    draft = draft.with_manifest(fitted_on=record)
    if draft.failed_stage or draft.measured is None or draft.manifest.accuracy is None:
        return draft
    measured, metric = replace(draft.measured, accuracy=draft.manifest.accuracy), draft.inputs.metric
    parts = [(measured, unrecorded(measured.data, record))]
    accuracy = Evidence(draft.manifest, parts, metric).accuracy()
    if accuracy.verdict == "warn" and accuracy.differences and (spare := _unlabelled_spare(draft, used)):
        tested = open_tested(draft.bundle, draft.device)
        more = gate.measure(tested, open_reference(draft.bundle, tested), spare, seconds=60 * draft.plan.gate.minutes)
        accuracy = Evidence(draft.manifest, [*parts, (more, unrecorded(more.data, record))]).accuracy()
    return draft.with_manifest(accuracy=accuracy)


def _unlabelled_spare(draft: Draft, used: Sequence[Dataset]) -> Dataset | None:
    """Returns the unused part of `data`. With labels it is probably the training set, on which answers differ less."""
    spare = draft.inputs.spare
    if spare is None or spare.all_labels is not None:
        return None
    with suppress(UsageError):  # its folders are no classes
        if draft.model.open_labelled(draft.plan.data or spare.path, "train").all_labels is not None:
            return None
    taken = {row for part in used if part.store is spare.store for row in part.rows}
    return replace(spare, rows=[row for row in spare.rows if row not in taken]) or None


def timing_device(draft: Draft) -> str:
    """Names the device where the target's engine runs, so that timing builds no other."""
    on_gpu = target_gpu_pairing(draft.bundle, draft.device)
    return str(on_gpu.device) if on_gpu else "cpu"


def with_simulated_top1(draft: Draft, simulation: Simulation) -> Draft:
    """Measures the simulation's accuracy too, since with few bits the limit on an engine's outputs is wide."""
    data, model = draft.inputs.verdict, draft.model
    record, accuracy = draft.manifest.quantization, draft.manifest.accuracy
    is_wanted = draft.plan.gate.simulate
    if is_wanted is None:
        is_wanted = bool(record.bits)
    if not (is_wanted and data and data.labels and accuracy and "top1" in accuracy.metrics):
        return draft

    decisions: dict[int, Decision | None] = {}
    with simulation.simulating(record.target, record.float_layers):
        for batch in model.reader.whole_inputs(data, model.spec.max_batch):
            outputs = model.objective.run(simulation, [model.reader.graph_input(batch.pixels)])
            decisions.update(zip(batch.positions, decide_each(model.task, outputs, batch.rows_per_input), strict=True))
    in_data_order = [decisions.get(position) for position in range(len(data))]
    top1 = model.task.metrics(in_data_order, data.labels)["top1"]
    return draft.with_manifest(accuracy=accuracy.model_copy(update={"simulated_top1": top1}))
