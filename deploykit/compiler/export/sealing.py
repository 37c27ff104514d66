"""The last step of an export: says what the measurements mean, and writes the report and the manifest."""

import logging
from collections.abc import Sequence
from pathlib import Path

from deploykit.common.bundle.manifest import REPORT_FILE, Manifest
from deploykit.common.bundle.measurements import Accuracy, Speed
from deploykit.common.bundle.writer import write_manifest
from deploykit.common.host.scratch import write_atomically
from deploykit.compiler.accelerate.exploring import Exploration
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.quantizing import Quantized
from deploykit.compiler.export.repair import RepairAttempt
from deploykit.compiler.export.report import render
from deploykit.compiler.quant.folding import op_of
from deploykit.errors import GateError, join_first
from deploykit.runtime.engines.parity import failure
from deploykit.spelling import flag, override

log = logging.getLogger(__name__)

_LARGEST_SIMULATION_GAP = 0.01
_WORTHWHILE_SPEEDUP = 1.1
_NEVER_QUANTIZED = ("scaled_dot_product_attention", "matmul", "bmm", "einsum", "conv_transpose")


def seal(
    draft: Draft,
    failed_report: Path,
    quantized: Quantized | None = None,
    repair: RepairAttempt | None = None,
    searched: Exploration | None = None,
) -> None:
    """Makes a bundle of the draft's folder. If a check has failed, writes `failed_report` and raises GateError."""
    if not draft.failed_stage:
        _explain(draft.manifest, quantized)
    cause = _failure(draft, repair)
    report = render(draft, cause or "", quantized, repair, searched)
    if cause:
        write_atomically(failed_report, report)
        raise GateError(f"{cause} The report is {failed_report}.")
    (draft.folder / REPORT_FILE).write_bytes(report)
    write_manifest(draft.folder, draft.with_files(REPORT_FILE).manifest)
    failed_report.unlink(missing_ok=True)


def _failure(draft: Draft, repair: RepairAttempt | None) -> str | None:
    if draft.failed_stage:
        tried = f" The noise stays this large, {repair.note}." if repair else ""
        return failure(draft.failed_stage) + tried
    accuracy = draft.manifest.accuracy
    if accuracy is None:
        return None
    if accuracy.verdict == "warn" and draft.plan.recipe.strict:
        return f"With {flag('strict', True)}, an undecided accuracy gate fails: {accuracy.doubt}."
    if accuracy.verdict != "fail":
        return None
    gate = accuracy.gate
    tried = f", {repair.note}" if repair else ""
    remedy = f"try {flag('quant', 'pact')} with more {flag('data')}" if gate.against == "float" else "improve the model"
    return (
        f"The accuracy gate failed: the engine {gate}{tried}; {remedy}, "
        f"or accept the loss with {override(f'gate.{gate.setting}=SHARE')}."
    )


def _explain(manifest: Manifest, quantized: Quantized | None) -> None:
    if manifest.speed:
        nodes = quantized.simulation.body.graph.nodes if quantized else ()
        operators = {getattr(op_of(node), "__name__", "") for node in nodes}
        costly = sorted(name for name in operators if name.startswith(_NEVER_QUANTIZED))
        explain_speed(manifest.speed, [*manifest.quantization.float_layers, *costly])
    if len(offered := manifest.precisions_for("cpu")) > 1:
        log.info("On a CPU, the fastest of these answers: %s. Here that is %s.", ", ".join(offered), offered[0])
    if manifest.accuracy:
        _explain_accuracy(manifest.accuracy)
    elif quantized:
        log.warning(
            "Accuracy was not measured, because there was no data. "
            f"Pass {flag('data', like='FOLDER')} to fit on your own images "
            f"(no labels needed), and {flag('val')} with a labelled folder or list to measure accuracy."
        )


def _explain_accuracy(accuracy: Accuracy) -> None:
    log.info("Accuracy: %s.", accuracy)
    simulated, real = accuracy.simulated_top1, accuracy.top1
    if simulated is not None and real is not None and abs(simulated - real) > _LARGEST_SIMULATION_GAP:
        log.warning("The engine's top-1 is more than a point away from the simulation's.")
    if accuracy.verdict == "warn":
        log.warning("The accuracy gate is undecided: %s.", accuracy.doubt)


def explain_speed(speed: Speed, left_in_float: Sequence[str]) -> None:
    if speed.rate >= _WORTHWHILE_SPEEDUP * speed.float_rate:
        log.info("Speed: %s.", speed)
        return
    cause = "No layer is left in float, so the network may be too small to gain."
    if left_in_float:
        cause = f"Left in float: {join_first(left_in_float, 12)}."
    log.warning("%s does not pay on this machine: %s. %s", speed.precision, speed, cause)
