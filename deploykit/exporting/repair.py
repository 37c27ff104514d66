"""Returns the fewest layers to float that close a shortfall. It never looks at the inputs that give the verdict."""

import logging
import math
import statistics
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from deploykit.bundle.measurements import Estimate, worst_of
from deploykit.core.precision import Target
from deploykit.datasets.dataset import Dataset
from deploykit.errors import some
from deploykit.exporting.draft import Draft, RepairAttempt
from deploykit.exporting.proving import check_stages, measure_accuracy
from deploykit.exporting.writing import write_int8_graphs
from deploykit.objectives.base import Tensors, as_arrays, concatenated_tensors
from deploykit.preparing.model import FRAMES_IN_A_BATCH, PreparedModel
from deploykit.quant.sensitivity import profile
from deploykit.quant.simulation import Simulation
from deploykit.tasks.evaluation import decide_each

log = logging.getLogger(__name__)

_SAFETY = 0.5  # of the loss that the gate allows, since other files will judge
_PROFILED_BATCHES = 4
_MOST_PRUNED = 12
_MOST_OF_FEW_BITS = 0.25  # with more of its layers in float, it is no longer the low-bit network that was asked for


class _Shortfall(NamedTuple):
    """How far a simulation is from the float model."""

    expected_loss: float
    distance: float


def needs_repair(draft: Draft) -> bool:
    return draft.quantized is not None and bool(_shortfalls(draft))


def _shortfalls(draft: Draft) -> list[Estimate]:
    """Repair only comes nearer to the float model, so a shortfall against a baseline is not its business."""
    gates = draft.manifest.accuracy.gates if draft.manifest.accuracy else ()
    return [gate for gate in gates if gate.against == "float" and gate.value < gate.wanted]


def repair(draft: Draft) -> Draft:
    """Chooses layers to leave in float, then writes, checks and measures the int8 graphs again."""
    quantized, inputs, gate = draft.quantized, draft.inputs, worst_of(_shortfalls(draft))
    assert quantized is not None
    assert inputs.fitting is not None
    if not draft.plan.gate.repair:
        return replace(draft, repair=RepairAttempt("and repair is off"))
    if inputs.for_repair is None:
        return replace(draft, repair=RepairAttempt("and --data holds no other inputs to repair it on"))

    log.info("The engine %s. Repairing, on other inputs.", gate)
    batches = _last_batches(draft.model, inputs.for_repair, draft.plan.gate.repair_inputs)
    simulation, target = quantized.simulation, draft.plan.quantization.target
    layers = choose_float_layers(simulation, draft.model, batches, gate, target, inputs.fitting.generated)
    if not layers:
        reason = "only all of them would do" if layers is None else "the other inputs show no need"
        log.info("No layer is returned to float: %s.", reason)
        return replace(draft, repair=RepairAttempt("and the repair found no layers that close the gap"))

    if simulation.has_few_bits and len(layers) > _MOST_OF_FEW_BITS * len(simulation.layers):
        note = f"and it would take {len(layers)} of its {len(simulation.layers)} layers in float to repair it"
        return replace(draft, repair=RepairAttempt(note))

    log.warning("Repair returns %d of %d layers to float: %s.", len(layers), len(simulation.layers), some(layers, 8))
    draft = replace(draft, repair=RepairAttempt(f"even with {len(layers)} layers in float", before=gate))
    return measure_accuracy(check_stages(write_int8_graphs(draft, quantized, also_float=layers)))


def choose_float_layers(
    simulation: Simulation,
    model: PreparedModel,
    batches: Sequence[Tensor],
    gate: Estimate,
    target: Target,
    generated: bool,
) -> list[str] | None:
    """The most sensitive layers, as few as will do. None if nothing short of all of them would."""
    sensitivity = profile(simulation, batches[:_PROFILED_BATCHES], target).sensitivity
    ranked = sorted(sensitivity.keys() - simulation.float_layers(target), key=lambda name: (-sensitivity[name], name))
    reference = _outputs(model, model.network, batches)

    @cache
    def shortfall_with(float_layers: frozenset[str]) -> _Shortfall:
        with simulation.simulating(target, float_layers):
            loss, distance = _shortfall(model, _outputs(model, simulation, batches), reference, gate)
        log.info("  %d layers in float: expected loss %.2f%%, divergence %.3g", len(float_layers), 100 * loss, distance)
        return _Shortfall(loss, distance)

    allowed = _allowed(gate, shortfall_with(frozenset()), generated, model.objective.has_steady_distance)

    def passes(layers: Sequence[str]) -> bool:
        found = shortfall_with(frozenset(layers))
        return found.expected_loss <= allowed.expected_loss and found.distance <= allowed.distance

    return fewest(ranked, passes)


def fewest(ranked: Sequence[str], passes: Callable[[Sequence[str]], bool]) -> list[str] | None:
    """The shortest start of `ranked` that passes, less those of its members that turn out not to be needed."""
    too_few, enough = -1, 0
    while not passes(ranked[:enough]):
        if enough >= len(ranked) - 1:
            return None
        too_few, enough = enough, min(max(1, 2 * enough), len(ranked) - 1)
    shortest = bisect_left(range(enough), True, too_few + 1, key=lambda count: passes(ranked[:count]))
    chosen = list(ranked[:shortest])
    for name in reversed(chosen[:-1][-_MOST_PRUNED:]):  # the last one is needed, or the start would be shorter
        without = [other for other in chosen if other != name]
        if passes(without):
            chosen = without
    return chosen


def _last_batches(model: PreparedModel, data: Dataset, most_frames: int) -> list[Tensor]:
    """From the end of the data, where calibration has not looked if there is enough."""
    # A batch of fewer frames is of larger images, and costs as much.
    count = max(1, most_frames // max(FRAMES_IN_A_BATCH, model.batch_size * (model.spec.frames or 1)))
    backwards = data.subset(reversed(range(len(data))))
    return list(islice(model.reader.in_order(backwards, model.batch_size), count))


@torch.no_grad()
def _outputs(model: PreparedModel, network: torch.nn.Module, batches: Sequence[Tensor]) -> Tensors:
    return concatenated_tensors([model.objective.named(network(batch)) for batch in batches])


def _shortfall(model: PreparedModel, outputs: Tensors, reference: Tensors, gate: Estimate) -> _Shortfall:
    """The loss is in the gate's own measure, estimated without labels."""
    ours, theirs = as_arrays(outputs), as_arrays(reference)
    task = model.task
    if gate.setting == "kept":
        loss = task.expected_loss(ours, theirs)
    else:
        likenesses = task.compare_without_labels(decide_each(task, ours), decide_each(task, theirs))
        loss = 1 - min(statistics.fmean(likeness.values) for likeness in likenesses)
    return _Shortfall(loss, float(model.objective.distance(outputs, reference).mean()))


def _allowed(gate: Estimate, unrepaired: _Shortfall, generated: bool, has_steady_distance: bool) -> _Shortfall:
    is_proved = gate.verdict == "fail"
    loss = 1 - gate.wanted
    if is_proved:
        loss *= _SAFETY
    # A few files may show no loss where the gate's have proved one. The loss follows the distance, which is steadier.
    distance = unrepaired.distance * loss / (1 - gate.value)
    if generated:  # generated images are of no class, so nearly all of them are close calls
        return _Shortfall(math.inf, distance)
    if not has_steady_distance:  # then the loss itself must shrink in that proportion
        return _Shortfall(min(loss, unrepaired.expected_loss * loss / (1 - gate.value)), math.inf)
    return _Shortfall(loss, distance if is_proved else math.inf)
