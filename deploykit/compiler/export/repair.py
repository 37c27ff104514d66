"""Returns to float the layers that close a shortfall at the least cost in time. It never looks at the gate's inputs."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from deploykit.common.bundle.measurements import Estimate
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.tasks.evaluation import decide_each, expected_loss
from deploykit.compiler.export.checking import check_stages, measure_accuracy
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.quantizing import Quantized
from deploykit.compiler.export.writing import write_int8_graphs
from deploykit.compiler.meaning.prepared import FRAMES_IN_A_BATCH, PreparedModel
from deploykit.compiler.quant.costs import by_noise_for_cost, layer_costs
from deploykit.compiler.quant.sensitivity import profile
from deploykit.compiler.quant.simulation import Simulation
from deploykit.errors import join_first
from deploykit.runtime.checks.expected_loss import distance_for
from deploykit.runtime.engines.parity import LARGEST_INT8_LIMIT
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_SAFETY = 0.6  # of the loss that the gate allows, since other files will judge
_PROFILED_BATCHES = 4
_MOST_PRUNED = 12
_MOST_OF_FEW_BITS = 0.25  # with more of its layers in float, it is no longer the low-bit network that was asked for


class _Shortfall(NamedTuple):
    finding: str
    """What the engine does wrong, as a clause."""
    tolerable: float
    """The fraction of its present loss that it may keep."""
    gate: Estimate | None = None


class RepairAttempt(NamedTuple):
    note: str
    """What was tried, as a clause for the message of a gate that still fails."""
    before: Estimate | None = None
    """If layers were returned to float: what the gate had measured until then."""


def repair_accuracy(draft: Draft, quantized: Quantized) -> tuple[Draft, RepairAttempt | None]:
    """Repairs a draft that falls short. A second round follows only if the first has helped, and not enough to pass."""
    shortfall = _shortfall_of(draft)
    if shortfall is None:
        return draft, None
    first, attempt = _repair(draft, quantized, shortfall)
    if first is not draft and first.has_failed and (shortfall := _shortfall_of(first)):
        second, last_attempt = _repair(first, quantized, shortfall)
        return second, last_attempt._replace(before=attempt.before)
    return first, attempt


def _shortfall_of(draft: Draft) -> _Shortfall | None:
    """Finds what repair has to mend in an int8 draft, if anything."""
    if accuracy := draft.manifest.accuracy:
        short = [each for each in accuracy.gates if each.falls_short and each.against == "float"]
        return min(map(_of_gate, short), key=lambda each: each.tolerable, default=None)
    failed, probes = draft.failed_stage, draft.probes[-1]
    distance = draft.model.task.distance_from_float(probes.simulated[draft.plan.recipe.target], probes.eager)
    allowed = distance_for(draft.manifest.gate.allowed_loss)
    if failed and failed.kind == "int8 engine":  # so much noise alone can part an engine from its simulation
        allowed = LARGEST_INT8_LIMIT / 2
    elif failed and failed.kind != "simulation":
        return None
    if distance <= allowed:
        return None
    return _Shortfall(f"has an error of {distance:.2g} against float", _SAFETY * (allowed / distance) ** 2)


def _of_gate(gate: Estimate) -> _Shortfall:
    ratio = (1 - gate.wanted) / (1 - gate.value)
    if gate.kind == "agreement":  # differences grow with the noise, and a loss with its square
        ratio **= 2
    return _Shortfall(str(gate), _SAFETY * ratio, gate)


def _repair(draft: Draft, quantized: Quantized, shortfall: _Shortfall) -> tuple[Draft, RepairAttempt]:
    """Chooses more layers to leave in float, then writes, checks and measures the int8 graphs again."""
    inputs = draft.inputs
    assert inputs.fitting is not None
    if not draft.plan.gate.repair:
        return draft, RepairAttempt("and repair is off")
    if inputs.for_repair is None:
        return draft, RepairAttempt(f"and {flag('data')} holds no other inputs to repair it on")
    log.info("The engine %s. Repairing, on other inputs.", shortfall.finding)
    simulation, before = quantized.simulation, draft.manifest.quantization.float_layers
    by_scores = shortfall.gate is not None and not inputs.fitting.generated
    added = _cheapest_layers(draft, simulation, inputs.for_repair, shortfall.tolerable, by_scores)
    if not added:
        reason = "only all of them would do" if added is None else "the other inputs show no need"
        log.info("No layer is returned to float: %s.", reason)
        return draft, RepairAttempt("and the repair found no layers that close the gap")
    layers = [*before, *added]
    if simulation.has_few_bits and len(layers) > _MOST_OF_FEW_BITS * len(simulation.layers):
        note = f"and it would take {len(layers)} of its {len(simulation.layers)} layers in float to repair it"
        return draft, RepairAttempt(note)
    log.warning(
        "Repair returns %d of %d layers to float: %s.", len(added), len(simulation.layers), join_first(added, 8)
    )
    draft = measure_accuracy(check_stages(write_int8_graphs(draft, quantized, also_float=layers)))
    return draft, RepairAttempt(f"even with {len(layers)} layers in float", shortfall.gate)


def _cheapest_layers(
    draft: Draft, simulation: Simulation, data: Dataset, tolerable: float, by_scores: bool
) -> list[str] | None:
    """Finds the layers that shrink the loss to the `tolerable` fraction of itself, or None if it takes them all.

    With `by_scores` the task estimates the loss. Generated images are of no class, so there the outputs' error counts.
    """
    model, task, target = draft.model, draft.model.task, draft.plan.recipe.target
    in_float = frozenset(draft.manifest.quantization.float_layers)
    batches = _last_batches(model, data, draft.plan.gate.repair_inputs)
    sensitivity = profile(simulation, batches[:_PROFILED_BATCHES], target).sensitivity
    for name in simulation.float_layers(target, in_float):
        del sensitivity[name]
    costs = layer_costs(simulation, batches[0])
    reference = model.objective.run(model.network, batches)

    @cache
    def loss_with(added: frozenset[str]) -> float:
        outputs = simulation.quantized_outputs(batches, target, in_float | added)
        if by_scores:
            loss = expected_loss(task, decide_each(task, outputs), decide_each(task, reference)).value
        else:
            loss = task.distance_from_float(outputs, reference) ** 2
        log.debug("  %d more layers in float: a loss of %.2g", len(added), loss)
        return loss

    allowed = tolerable * loss_with(frozenset())
    ranked = by_noise_for_cost(sensitivity, costs)
    return cheapest(ranked, costs, lambda layers: loss_with(frozenset(layers)) <= allowed)


def cheapest(
    ranked: Sequence[str], costs: Mapping[str, float], passes: Callable[[Sequence[str]], bool]
) -> list[str] | None:
    """Finds the shortest start of `ranked` that passes, less those of its costliest members that prove unneeded."""
    too_few, enough = -1, 0
    while not passes(ranked[:enough]):
        if enough >= len(ranked) - 1:
            return None
        too_few, enough = enough, min(max(1, 2 * enough), len(ranked) - 1)
    shortest = bisect_left(range(enough), True, too_few + 1, key=lambda count: passes(ranked[:count]))
    chosen = list(ranked[:shortest])
    doubtful = chosen[:-1]  # the last one is needed, or the start would be shorter
    for name in sorted(doubtful, key=costs.__getitem__, reverse=True)[:_MOST_PRUNED]:
        without = [other for other in chosen if other != name]
        if passes(without):
            chosen = without
    return chosen


def _last_batches(model: PreparedModel, data: Dataset, most_frames: int) -> list[Tensor]:
    """Reads batches from the end of the data, where calibration has not looked if there is enough."""
    # A batch of fewer frames is of larger images, and costs as much.
    count = max(1, most_frames // max(FRAMES_IN_A_BATCH, model.batch_size * (model.spec.frames or 1)))
    backwards = data.subset(reversed(range(len(data))))
    return list(islice(model.reader.in_order(backwards, model.batch_size), count))
