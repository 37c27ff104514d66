"""Chooses a longer run of PACT for an export whose calibrated network has a loss to recover."""

import math

import torch

from deploykit.common.config.training import AUTO_FEATURES, TrainingSettings
from deploykit.common.tasks.evaluation import decide_each, expected_loss
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.objectives.base import as_arrays, concatenated_tensors
from deploykit.compiler.planning.defaults import LOW_BIT_BATCH_SIZE, low_bit_defaults, training_settings
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.quant.costs import layer_costs
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.training.data import FittingData

_WORTH_RECOVERING = 0.5  # of the loss that the gate allows
_STEPS_AT_8_BITS = 640
_COST_OF_A_SMALL_STEP = 8 * 1.2e8  # MobileNetV3 on a batch of 8, which takes a fifth of a second on two cores
_SMALL_IMAGE_PIXELS = 64 * 64
_MOST_EPOCHS = 40
_EVALUATIONS = 8


def recovering_settings(
    plan: Plan, model: PreparedModel, data: FittingData, simulation: Simulation
) -> TrainingSettings | None:
    """Returns settings that take a few minutes on a CPU, or None if the usual short trial will do."""
    if data.generated or not plan.training.distill or plan.teacher:
        return None
    given, low = plan.training_as_given, low_bit_defaults(plan.record)
    if low:
        if model.spec.height * model.spec.width <= _SMALL_IMAGE_PIXELS:
            given = given.with_defaults(batch_size=LOW_BIT_BATCH_SIZE)
        steps, cost_at_ease = low.steps, 4 * _COST_OF_A_SMALL_STEP
    elif _expected_loss(plan, model, data, simulation) > _WORTH_RECOVERING * (1 - plan.gate.kept):
        # The scores of a few hundred images teach too little. It is the activations that bring the gain.
        given = given.with_defaults(features=AUTO_FEATURES, lr=4e-6, threshold_lr=1e-3)
        steps, cost_at_ease = _STEPS_AT_8_BITS, _COST_OF_A_SMALL_STEP
    else:
        return None
    batch = next(model.reader.in_order(data.fit, 2))
    cost = given.batch_size * sum(layer_costs(simulation, batch).values())
    steps_per_epoch = math.ceil(len(data.fit) / given.batch_size)
    # A larger network uses the CPU better, so the time of a step grows only as the root of its cost.
    steps = min(round(steps * min(1, math.sqrt(cost_at_ease / cost))), _MOST_EPOCHS * steps_per_epoch)
    given = given.with_defaults(eval_every=math.ceil(steps / steps_per_epoch / _EVALUATIONS))
    return training_settings(plan.record.model_copy(update={"train": given}), length={"steps": steps})


@torch.no_grad()
def _expected_loss(plan: Plan, model: PreparedModel, data: FittingData, simulation: Simulation) -> float:
    batches = list(model.reader.in_order(data.held_out.subset(range(min(len(data.held_out), 32))), model.batch_size))

    def decisions() -> list[object]:
        outputs = concatenated_tensors([simulation.named_outputs(batch) for batch in batches])
        return list(decide_each(model.task, as_arrays(outputs)))

    in_float = decisions()
    with simulation.simulating(plan.quantization.target):
        return expected_loss(model.task, decisions(), in_float).value
