"""Chooses the inputs that give the verdict, and says what the measurements mean."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from deploykit.bundle.manifest import Manifest
from deploykit.bundle.measurements import Accuracy
from deploykit.datasets.dataset import Dataset
from deploykit.datasets.overlap import shared_inputs
from deploykit.errors import GateError, UsageError, some
from deploykit.preparing.data import FittingData
from deploykit.preparing.model import PreparedModel
from deploykit.quant.folding import op_of
from deploykit.quant.simulation import Simulation

log = logging.getLogger(__name__)

_SIMULATION_GAP = 0.01
_WORTHWHILE = 1.1
_NEVER_QUANTIZED = ("scaled_dot_product_attention", "matmul", "bmm", "einsum", "conv_transpose")


@dataclass(frozen=True)
class Split:
    verdict: Dataset | None
    """None with generated images alone, which gate parity only."""
    others: Dataset | None
    """What a repair may look at."""
    overlap: int = 0
    generated: bool = False


def split_for_verdict(start: PreparedModel, data: FittingData | None) -> Split:
    recipe = start.recipe
    val = start.open(recipe.val) if recipe.val else None
    if data is None or data.generated:
        return Split(val, data.fit if data else None, generated=True)
    if val is None:
        held_out = data.held_out
        if held_out.all_labels is None:
            with suppress(UsageError):  # --data need not be sorted into this model's classes
                held_out = replace(held_out, all_labels=start.open(held_out.path).all_labels)
        return Split(held_out, data.fit)
    ours, theirs = shared_inputs(replace(data.fit, rows=[*data.fit.rows, *data.held_out.rows]), val)
    if theirs:
        log.warning(
            "%d of the %d inputs of --val are also in --data, so accuracy may look better than it is.",
            len(theirs),
            len(val),
        )
    others = data.fit.subset(position for position in range(len(data.fit)) if position not in ours)
    return Split(val, others if len(others) else None, len(theirs))


def judge_accuracy(accuracy: Accuracy, repair_note: str) -> None:
    log.info("Accuracy: %s.", accuracy)
    if accuracy.simulated_top1 is not None and abs(accuracy.simulated_top1 - (accuracy.top1 or 0)) > _SIMULATION_GAP:
        log.warning("The engine's top-1 is more than a point away from the simulation's.")
    gate = accuracy.gate
    if accuracy.verdict == "warn":
        log.warning("The accuracy gate is undecided: %s.", accuracy.doubt)
    elif accuracy.verdict == "fail":
        field = "kept" if gate.measure == "top-1 kept" else "agreement"
        raise GateError(
            f"The accuracy gate failed: the engine {gate}{repair_note}; try --quant pact with more --data, "
            f"or accept the loss with --set gate.{field}=SHARE."
        )


def judge_speed(manifest: Manifest, simulation: Simulation | None) -> None:
    if (speed := manifest.speed) is None:
        return
    if speed.rate >= _WORTHWHILE * speed.float_rate:
        log.info("Speed: %s.", speed)
        return
    operators = {getattr(op_of(node), "__name__", "") for node in simulation.body.graph.nodes} if simulation else set()
    left = [
        *manifest.quantization.float_layers,
        *sorted(name for name in operators if name.startswith(_NEVER_QUANTIZED)),
    ]
    cause = (
        f"Left in float: {some(left, 12)}."
        if left
        else "No layer is left in float, so the network may be too small to gain."
    )
    log.warning("%s does not pay on this machine: %s. %s", speed.precision, speed, cause)
