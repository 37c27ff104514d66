"""The last step of an export: says what the measurements mean, and writes the report and the manifest."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from deploykit.common.bundle.measurements import Accuracy, Speed
from deploykit.common.bundle.writer import write_manifest
from deploykit.common.host.scratch import write_atomically
from deploykit.common.tasks.base import format_metric, title_of
from deploykit.compiler.accelerate.exploring import Exploration
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.quantizing import Quantized
from deploykit.compiler.export.repair import RepairAttempt
from deploykit.compiler.export.report import model_part
from deploykit.compiler.quant.folding import op_of
from deploykit.errors import GateError, join_first
from deploykit.runtime.checks import stage_table
from deploykit.runtime.checks.report import render
from deploykit.runtime.checks.review import options_of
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
    cause, checks = _failure(draft, repair), draft.manifest.checks
    for line in stage_table.lines(checks):
        log.log(logging.INFO if cause else logging.DEBUG, "  %s", line)
    if not draft.failed_stage:
        ran = sum(check.verdict != "skipped" for check in checks)
        log.info("Stages: %d were checked, and none failed.", ran)
        _explain(draft, quantized)
    report = partial(
        render,
        measured=draft.measured,
        model_part=model_part(draft, quantized, searched),
        before_repair=repair.before if repair else None,
    )
    if cause:
        write_atomically(failed_report, report(draft.manifest, version="", failure=cause))
        raise GateError(f"{cause} The report is {failed_report}.")
    write_manifest(draft.folder, draft.manifest, report)
    failed_report.unlink(missing_ok=True)


def _failure(draft: Draft, repair: RepairAttempt | None) -> str | None:
    if draft.failed_stage:
        tried = f" The noise stays this large, {repair.note}." if repair else ""
        return failure(draft.failed_stage) + tried
    accuracy = draft.manifest.accuracy
    if accuracy is None:
        return None
    if accuracy.verdict == "warn" and draft.plan.recipe.strict:
        return f"With {flag('strict', True)}, an undecided accuracy gate fails: {_doubt(draft, accuracy)}."
    if accuracy.verdict != "fail":
        return None
    gate = accuracy.gate
    tried = f", {repair.note}" if repair else ""
    remedy = f"try {flag('quant', 'pact')} with more {flag('data')}" if gate.against == "float" else "improve the model"
    return (
        f"The accuracy gate failed: the engine {gate}{tried}; {remedy}, "
        f"or accept the loss with {override(f'gate.{gate.setting}=SHARE')}."
    )


def _doubt(draft: Draft, accuracy: Accuracy) -> str:
    data = draft.plan.data if accuracy.metrics else draft.plan.val or draft.plan.data  # whichever has no labels
    return accuracy.doubt_with(str(data) if isinstance(data, Path) else "DATA", options_of(draft.plan.recipe.out))


def _explain(draft: Draft, quantized: Quantized | None) -> None:
    manifest = draft.manifest
    if manifest.speed:
        nodes = quantized.simulation.body.graph.nodes if quantized else ()
        operators = {getattr(op_of(node), "__name__", "") for node in nodes}
        costly = sorted(name for name in operators if name.startswith(_NEVER_QUANTIZED))
        explain_speed(manifest.speed, [*manifest.quantization.float_layers, *costly])
    if len(offered := manifest.precisions_for("cpu")) > 1:
        log.info("Precision: %s answers here. Another CPU takes the fastest of %s.", offered[0], ", ".join(offered))
    if manifest.accuracy:
        _explain_accuracy(draft, manifest.accuracy)
    elif quantized:
        log.warning(
            "Accuracy was not measured, because there was no data. "
            f"Pass {flag('data', like='FOLDER')} to fit on your own images "
            f"(no labels needed), and {flag('val')} with a labelled folder or list to measure accuracy."
        )


def _explain_accuracy(draft: Draft, accuracy: Accuracy) -> None:
    log.debug("Measured: %s.", accuracy)
    findings = [f"the engine {accuracy.gate}"] if accuracy.gates else []
    for name, value in islice(accuracy.metrics.items(), 1):
        ours, theirs = (format_metric(name, each) for each in (value, accuracy.float_metrics.get(name, value)))
        findings.insert(0, f"{title_of(name)} {ours}" + (f", and float has {theirs}" if accuracy.gates else ""))
    log.info("Accuracy: %s.", "; ".join(findings) or "that of float")
    simulated, real = accuracy.simulated_top1, accuracy.top1
    if simulated is not None and real is not None and abs(simulated - real) > _LARGEST_SIMULATION_GAP:
        log.warning("The engine's top-1 is more than a point away from the simulation's.")
    if accuracy.verdict == "warn":
        log.warning("The accuracy gate is undecided: %s.", _doubt(draft, accuracy))
    elif accuracy.verdict == "pass" and accuracy.gates:
        log.info("The accuracy gate has passed.")


def explain_speed(speed: Speed, left_in_float: Sequence[str]) -> None:
    if speed.rate >= _WORTHWHILE_SPEEDUP * speed.float_rate:
        log.info("Speed: %s.", speed)
        return
    cause = "No layer is left in float, so the network may be too small to gain."
    if left_in_float:
        cause = f"Left in float: {join_first(left_in_float, 12)}."
    log.warning("%s does not pay on this machine: %s. %s", speed.precision, speed, cause)
