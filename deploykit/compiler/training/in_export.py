"""The run of PACT inside an export. It goes through the same loop as `deploykit train`."""

import logging
import math
from contextlib import ExitStack
from dataclasses import replace

import torch

from deploykit.common.config.training import AUTO_FEATURES, TrainingSettings
from deploykit.common.tasks.evaluation import decide_each, expected_loss
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.defaults import LOW_BIT_BATCH_SIZE, low_bit_defaults, training_settings
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.quant.costs import layer_costs
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.table import CalibrationTable
from deploykit.compiler.training.data import FittingData
from deploykit.compiler.training.devices import World
from deploykit.compiler.training.loop import Trainer
from deploykit.compiler.training.run_folder import checkpoint_to_resume, header_of, locked
from deploykit.compiler.training.setup import make_loader, make_trainer

log = logging.getLogger(__name__)

_TRIAL_SHARE = 0.25
_WORTH_RECOVERING = 0.5  # of the loss that the gate allows
_STEPS_AT_8_BITS = 640
_COST_OF_A_SMALL_STEP = 8 * 1.2e8  # MobileNetV3 on a batch of 8, which takes a fifth of a second on two cores
_SMALL_IMAGE_PIXELS = 64 * 64
_MOST_EPOCHS = 40
_EVALUATIONS = 8


class PactRun:
    """Runs PACT for an export. Making one builds the loader, which refuses unsuitable data before the slow steps."""

    def __init__(self, plan: Plan, model: PreparedModel, data: FittingData, device: torch.device) -> None:
        self._plan, self._model, self._data = plan, model, data
        self._world = World(device)
        self._loader = make_loader(plan.recipe, data, model, self._world)

    def train(self, simulation: Simulation, table: CalibrationTable) -> Trainer:
        """Leaves a calibrated simulation in its best state, which may be the one that it started in."""
        plan, model, data, loader = self._plan, self._model, self._data, self._loader
        is_trial = not (plan.training_as_given.steps or plan.training_as_given.epochs)
        if is_trial and (longer := _recovering_settings(plan, model, data, simulation)):
            log.info("There is a loss to recover, so PACT trains for %d steps.", longer.steps)
            plan, is_trial = replace(plan, recipe=plan.recipe.model_copy(update={"train": longer})), False
            loader = make_loader(plan.recipe, data, model, self._world)
        if data.generated:  # weights tuned on generated images would drift away from photos
            _freeze_all_but_thresholds(simulation)
        trainer = make_trainer(plan, model, simulation, data, loader, self._world)
        # On a small held-out set, the distance from the teacher is far steadier than the metric.
        trainer.by_metric = not plan.recipe.train.distill
        with ExitStack() as stack, simulation.simulating(plan.recipe.target):
            if folder := plan.recipe.train.out:
                stack.enter_context(locked(folder))
                checkpoint_to_resume(folder, resume=False)
                trainer.header = header_of(self._plan, model, data, loader.sampler, table)
            trainer.run(trial_share=_TRIAL_SHARE if is_trial else None)
        assert trainer.best_state is not None
        trainer.student.eval().load_state_dict(trainer.best_state)
        if trainer.best_step:
            log.info("PACT is kept, at step %d.", trainer.best_step)
        elif trainer.gave_up:
            log.info("PACT has not beaten the calibrated start after %d steps, so that is kept.", trainer.step)
        else:
            log.info("The calibrated start is kept.")
        return trainer


def _freeze_all_but_thresholds(simulation: Simulation) -> None:
    thresholds = {threshold for quantizer in simulation.quantizers for threshold in quantizer.parameters()}
    for tensor in simulation.parameters():
        if tensor not in thresholds:
            tensor.requires_grad_(False)


def _recovering_settings(
    plan: Plan, model: PreparedModel, data: FittingData, simulation: Simulation
) -> TrainingSettings | None:
    """Returns settings that take a few minutes on a CPU, or None if the usual short trial will do."""
    if data.generated or not plan.recipe.train.distill or plan.teacher:
        return None
    given, low = plan.training_as_given, low_bit_defaults(plan.recipe)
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
    return training_settings(plan.recipe.model_copy(update={"train": given}), length={"steps": steps})


def _expected_loss(plan: Plan, model: PreparedModel, data: FittingData, simulation: Simulation) -> float:
    batches = list(model.reader.in_order(data.held_out.subset(range(min(len(data.held_out), 32))), model.batch_size))
    pair = simulation.quantized_outputs(batches, plan.recipe.target), model.objective.run(simulation, batches)
    return expected_loss(model.task, *(decide_each(model.task, outputs) for outputs in pair)).value
