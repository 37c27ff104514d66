"""The run of PACT inside an export. It goes through the same loop as `deploykit train`."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from deploykit.common.core.curves import Curves
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.table import CalibrationTable
from deploykit.compiler.training.data import FittingData
from deploykit.compiler.training.loop import Trainer
from deploykit.compiler.training.recovery import recovering_settings
from deploykit.compiler.training.run_folder import claimed, last_of
from deploykit.compiler.training.saving import header_of, saving_to
from deploykit.compiler.training.setup import make_loader, make_setup
from deploykit.compiler.training.world import World

log = logging.getLogger(__name__)

_TRIAL_SHARE = 0.25


@dataclass(frozen=True)
class PactResult:
    beat_its_start: bool
    curves: Curves


class PactRun:
    """Runs PACT for an export. Making one builds the loader, which refuses unsuitable data before the slow steps."""

    def __init__(self, plan: Plan, model: PreparedModel, data: FittingData, device: torch.device) -> None:
        self._plan, self._model, self._data = plan, model, data
        self._world = World(device)
        self._loader = make_loader(plan.training, plan.seed, data, model, self._world)

    def train(self, simulation: Simulation, table: CalibrationTable) -> PactResult:
        """Leaves a calibrated simulation in its best state, which may be the one that it started in."""
        plan, loader, given = self._plan, self._loader, self._plan.training_as_given
        is_trial = not (given.steps or given.epochs)
        if is_trial and (longer := recovering_settings(plan, self._model, self._data, simulation)):
            log.info("There is a loss to recover, so PACT trains for %d steps.", longer.steps)
            plan, is_trial = replace(plan, training=longer), False
            loader = make_loader(longer, plan.seed, self._data, self._model, self._world)
        if self._data.generated:  # weights tuned on generated images would drift away from photos
            _freeze_all_but_thresholds(simulation)
        # On a small held-out set, the distance from the teacher is far steadier than the metric.
        by_metric = not plan.training.distill
        setup = make_setup(plan, self._model, simulation, self._data, loader, self._world, by_metric)
        with ExitStack() as stack:
            if folder := plan.training.out:
                stack.enter_context(claimed(folder))
                last_of(folder, resume=False)
                setup = saving_to(folder, setup, simulation, header_of(plan, self._model, self._data, setup, table))
            trainer = Trainer(setup, trial_share=_TRIAL_SHARE if is_trial else None)
            with simulation.simulating(plan.quantization.target):
                trainer.run()
        assert trainer.best_state is not None
        setup.student.eval().load_state_dict(trainer.best_state)
        if trainer.best_step:
            log.info("PACT is kept, at step %d.", trainer.best_step)
        elif trainer.gave_up:
            log.info("PACT has not beaten the calibrated start after %d steps, so that is kept.", trainer.step)
        else:
            log.info("The calibrated start is kept.")
        return PactResult(trainer.best_step > 0, setup.curves)


def _freeze_all_but_thresholds(simulation: Simulation) -> None:
    thresholds = {threshold for quantizer in simulation.quantizers for threshold in quantizer.parameters()}
    for tensor in simulation.parameters():
        if tensor not in thresholds:
            tensor.requires_grad_(False)
