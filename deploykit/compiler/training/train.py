"""`deploykit train`: a run in float or with PACT, which can be stopped and resumed."""

import logging
import shlex
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from deploykit.common.config.schema import Recipe
from deploykit.compiler.meaning.prepared import PreparedModel, prepare_model
from deploykit.compiler.planning.plan import NOTHING, Given, Plan, plan_training
from deploykit.compiler.planning.training_checkpoints import Curves, TrainingCheckpoint
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.sources.loading import is_factory
from deploykit.compiler.training.calibrating import calibrated_simulation, find_table
from deploykit.compiler.training.data import fitting_data
from deploykit.compiler.training.devices import World, process_group
from deploykit.compiler.training.run_folder import check_resumable, checkpoint_to_resume, header_of, locked
from deploykit.compiler.training.seeding import seeded
from deploykit.compiler.training.setup import make_loader, make_trainer
from deploykit.errors import UsageError
from deploykit.spelling import flag

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """What `train` came to."""

    checkpoint: Path
    """The best checkpoint, which `export` takes."""
    best_step: int
    """The step at which `checkpoint` was saved. 0 means that no step beat the start."""
    steps: int
    """The length of the whole run, in optimizer steps."""
    curves: Curves
    """The losses and the held-out metric by name, each as pairs of a step and a value."""

    def to_dict(self) -> dict[str, object]:
        """Returns the fields as plain data that JSON can hold."""
        curves = {name: [list(point) for point in points] for name, points in self.curves.items()}
        return {"checkpoint": str(self.checkpoint), "best_step": self.best_step, "steps": self.steps, "curves": curves}


def run_training(
    recipe: Recipe, resume: bool, usual_folder: Path = Path("runs"), given: Given = NOTHING
) -> TrainingResult:
    """Trains as the recipe says, into `train.out` or else `usual_folder`."""
    with process_group(recipe.device) as world, seeded(recipe.seed):
        if not world.is_main:
            logging.getLogger("deploykit").setLevel(logging.ERROR)
        folder = recipe.train.out or usual_folder
        with locked(folder) if world.is_main else nullcontext():
            last = checkpoint_to_resume(folder, resume)
            plan = plan_training(recipe, folder, given, last.header.recipe if last else None)
            return _train(plan, folder, last, world)


def _train(plan: Plan, folder: Path, last: TrainingCheckpoint | None, world: World) -> TrainingResult:
    recipe, model = plan.recipe, prepare_model(plan)
    val = model.open_labelled(plan.val) if plan.val else None
    data = fitting_data(plan, model, val)
    if data is None:
        raise UsageError(f"There is nothing to train on; set `data` in the recipe, or pass {flag('data')}.")
    loader = make_loader(recipe, data, model, world)

    network: nn.Module = model.network
    table = None
    if recipe.quant == "pact":
        table = last.header.table if last else find_table(recipe.calib, model.subject)
        network, table = calibrated_simulation(recipe, model, data, table, world.device)

    trainer = make_trainer(plan, model, network, data, loader, world)
    trainer.header = header_of(plan, model, data, loader.sampler, table)
    if last:
        check_resumable(last.header, trainer.header)
        trainer.weights.load_state_dict(last.state)
        trainer.curves.update(last.header.curves)
    log.info("Training %s on %s, into %s.", "with PACT" if table else "in float", world.device, folder)
    if isinstance(network, Simulation):  # only now, since a teacher that is copied from it computes in float
        network.simulate(recipe.target)
    trainer.run(last.progress if last else None)
    _announce_result(plan, model, trainer.best_step, folder / "best.pt")
    return TrainingResult(folder / "best.pt", trainer.best_step, trainer.total, trainer.curves)


def _announce_result(plan: Plan, model: PreparedModel, best_step: int, best: Path) -> None:
    if best_step and plan.given.model is not None:
        log.info("The best step was %d. Export it with `export(model, checkpoint=%r)`.", best_step, str(best))
    elif best_step:
        own_model = [plan.recipe.model] if is_factory(plan.recipe.model) else []
        command = shlex.join(["deploykit", "export", *own_model, "--checkpoint", str(best)])
        log.info("The best step was %d. Export it with `%s`.", best_step, command)
    else:
        weights = "weights that are still random" if model.origin.random_weights else "the weights that it started with"
        log.warning(
            f"Training did not help: no step beat the start on the held-out inputs, so {best} holds {weights}. "
            "Check the labels, or change train.lr or train.epochs."
        )
