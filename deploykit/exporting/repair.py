"""Returns the fewest layers to float that close a shortfall. It never looks at the inputs that give the verdict."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from deploykit.bundle.measurements import Estimate
from deploykit.core.precision import Target
from deploykit.objectives.classification import distillation
from deploykit.preparing.model import PreparedModel
from deploykit.quant.sensitivity import profile
from deploykit.quant.simulation import Simulation

log = logging.getLogger(__name__)

_SAFETY = 0.5  # of the loss that the gate allows, since other files will judge
_PROFILED_BATCHES = 4
_MOST_PRUNED = 12


def repair(
    simulation: Simulation,
    start: PreparedModel,
    batches: Sequence[Tensor],
    gate: Estimate,
    target: Target,
    generated: bool,
) -> list[str] | None:
    """The layers that it added to `simulation.in_float`. None if nothing short of all of them would do."""
    sensitivity, given = (
        profile(simulation, batches[:_PROFILED_BATCHES], target).sensitivity,
        frozenset(simulation.in_float),
    )
    ranked = sorted(sensitivity.keys() - given, key=lambda name: (-sensitivity[name], name))
    with torch.no_grad():
        wanted = torch.cat([start.network(batch) for batch in batches])

    @cache
    def losses(layers: frozenset[str]) -> tuple[float, float]:
        simulation.in_float = set(given | layers)
        simulation.use(target)
        with torch.no_grad():
            logits = torch.cat([simulation(batch) for batch in batches]).cpu()
        loss, distance = _expected_loss(logits, wanted, gate), float(distillation(logits, wanted, "softmax").mean())
        log.info("  %d layers in float: expected loss %.2f%%, divergence %.3g", len(layers), 100 * loss, distance)
        return loss, distance

    # Without proof of a shortfall, these inputs need only do as well as the gate asks.
    allowed = (1 - gate.wanted) * (_SAFETY if gate.verdict == "fail" else 1)
    # Few files may show no loss where the gate's have proved one. It follows the divergence, which is steadier.
    farthest = losses(frozenset())[1] * allowed / (1 - gate.value) if gate.verdict == "fail" or generated else math.inf
    if generated:  # they are of no class, so nearly all are close calls
        allowed = math.inf

    def passes(layers: Sequence[str]) -> bool:
        loss, distance = losses(frozenset(layers))
        return loss <= allowed and distance <= farthest

    chosen = fewest(ranked, passes)
    simulation.in_float = set(given).union(chosen or ())
    return chosen


def fewest(ranked: Sequence[str], passes: Callable[[Sequence[str]], bool]) -> list[str] | None:
    """The shortest start of `ranked` that passes, less those of its members that turn out not to be needed."""
    failed, size = -1, 0
    while not passes(ranked[:size]):
        if size >= len(ranked) - 1:
            return None
        failed, size = size, min(max(1, 2 * size), len(ranked) - 1)
    chosen = list(ranked[: bisect_left(range(size), True, failed + 1, key=lambda count: passes(ranked[:count]))])
    for name in chosen[-2 : -2 - _MOST_PRUNED : -1]:
        if passes(without := [other for other in chosen if other != name]):
            chosen = without
    return chosen


def _expected_loss(logits: Tensor, wanted: Tensor, gate: Estimate) -> float:
    """Without labels: float's own scores say how likely each class is to be right, so a near tie costs little."""
    if gate.measure == "agreement":
        return float((logits.argmax(1) != wanted.argmax(1)).float().mean())
    chances = wanted.softmax(1)
    return 1 - float(chances.gather(1, logits.argmax(1, keepdim=True)).sum() / chances.amax(1).sum())
