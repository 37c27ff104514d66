"""`deploykit train`, and the PACT that an export runs. Both go through the one loop."""

import copy
import logging
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from deploykit.config.schema import Recipe
from deploykit.errors import UsageError, some
from deploykit.graphs.capture import capture
from deploykit.preparing.data import FittingData, fitting_data
from deploykit.preparing.model import PreparedModel, load_start, start_quantizing
from deploykit.preparing.plan import following_checkpoint
from deploykit.preparing.seeding import seeded
from deploykit.preparing.training_checkpoints import RunHeader, TrainingCheckpoint, write_training_checkpoint
from deploykit.quant.simulation import Simulation
from deploykit.quant.table import CalibrationTable, read_table
from deploykit.training.loaders import Loader
from deploykit.training.loop import Trainer, TrainingSetup
from deploykit.training.monitor import Curves
from deploykit.training.run_folder import claimed, last_of
from deploykit.training.setup import make_job, make_loader, with_defaults
from deploykit.training.world import World, joined

log = logging.getLogger(__name__)

# These may differ between a run and its resumption without changing its result.
_FREE_ON_RESUME: Any = {
    "description": True,
    "device": True,
    "out": True,
    "allow_pickle": True,
    "train": {"workers", "out"},
}


def run_training(recipe: Recipe, resume: bool) -> Path | None:
    """Returns the best checkpoint, in the process that wrote it."""
    if recipe.quant not in ("none", "pact"):
        raise UsageError(f"train has nothing to do for quant: {recipe.quant}; use none or pact, or `deploykit export`.")
    with joined(recipe.device) as world, seeded(recipe.seed):
        if not world.leads:
            logging.getLogger("deploykit").setLevel(logging.ERROR)
        assert recipe.train.out is not None
        with claimed(recipe.train.out) if world.leads else nullcontext():
            best = _train(recipe, resume, world)
    return best if world.leads else None


def _train(recipe: Recipe, resume: bool, world: World) -> Path:
    recipe, trained = following_checkpoint(recipe, continue_pact=False)
    recipe = with_defaults(recipe, exporting=False)
    assert recipe.train.out is not None
    folder = recipe.train.out
    last = last_of(folder, resume)
    pact = recipe.quant == "pact"
    # Float training is what fills a new head, so there a tensor that does not fit is dropped with a notice.
    lenient = {} if pact else {"drop_mismatched": True, "allow_random_weights": True}
    start = load_start(recipe.model_copy(update=lenient), trained=trained.header if trained else None)
    start = replace(
        start, recipe=recipe.model_copy(update={"score": start.recipe.score, "sampling": start.recipe.sampling})
    )
    data = fitting_data(
        recipe, start.classes, start.spec.frames is not None, start.open(recipe.val) if recipe.val else None
    )
    if data is None:
        raise UsageError("There is nothing to train on; set `data` in the recipe, or pass --data.")
    loader = make_loader(start.recipe, data, start.reader, world)

    student: nn.Module = start.network
    table = None
    if pact:
        student = simulation = Simulation(capture(start.network, start.spec), recipe)
        simulation.move(world.device)
        saved_table = last.header.table if last else read_table(recipe.calib, start.subject) if recipe.calib else None
        table = start_quantizing(simulation, start, data, saved_table)
    job = _job(start, student, data, loader, world, by_top1=True)
    header = _header(start, job, table)
    if last:
        _check_resumable(last.header, header)
        _weights_of(student).load_state_dict(last.state)
        job.curves.update(last.header.curves)
    log.info("Training %s on %s, into %s.", "with PACT" if pact else "in float", world.device, folder)
    trainer = Trainer(_saving(job, student, header), last.progress if last else None)
    trainer.run()
    best = folder / "best.pt"
    if trainer.best_step:
        log.info("The best step was %d. Export it with `deploykit export --checkpoint %s`.", trainer.best_step, best)
    else:
        log.warning(
            "Training did not help: no step beat the start on the held-out inputs, so %s holds %s. "
            "Check the labels, or change train.lr or train.epochs.",
            best,
            "weights that are still random" if start.origin.random_weights else "the weights that it started with",
        )
    return best


def run_pact(
    simulation: Simulation,
    start: PreparedModel,
    data: FittingData,
    loader: Loader,
    table: CalibrationTable,
    world: World,
) -> tuple[bool, Curves]:
    """Leaves a calibrated simulation in its best state. Returns whether that beats its start, and the curves."""
    if data.generated:  # weights tuned on generated images would drift away from photos
        thresholds = {limit for quantizer in simulation.quantizers for limit in quantizer.parameters()}
        for tensor in simulation.parameters():
            tensor.requires_grad_(tensor.requires_grad and tensor in thresholds)
    # On a small held-out set, the distance from the teacher is far steadier than top-1.
    job = _job(start, simulation, data, loader, world, by_top1=not start.recipe.train.distill)
    with ExitStack() as stack:
        if folder := start.recipe.train.out:
            stack.enter_context(claimed(folder))
            last_of(folder, resume=False)
            job = _saving(job, simulation, _header(start, job, table))
        trainer = Trainer(job)
        trainer.run()
    assert trainer.best_state is not None
    job.student.eval().load_state_dict(trainer.best_state)
    log.info(
        "%s.", f"PACT is kept, at step {trainer.best_step}" if trainer.best_step else "The calibrated start is kept"
    )
    return trainer.best_step > 0, job.curves


def _job(
    start: PreparedModel, student: nn.Module, data: FittingData, loader: Loader, world: World, by_top1: bool
) -> TrainingSetup:
    def own_teacher() -> nn.Module:
        teacher = copy.deepcopy(student)
        if isinstance(teacher, Simulation):
            teacher.use(None)
        return teacher

    return make_job(start.recipe, student, own_teacher, data, loader, world, by_top1)


def _weights_of(student: nn.Module) -> nn.Module:
    return student if isinstance(student, Simulation) else student.get_submodule("model")


def _header(start: PreparedModel, job: TrainingSetup, table: CalibrationTable | None) -> RunHeader:
    # Absolute paths, so that an export from another folder finds the weights that PACT started from.
    files = tuple(str(Path(name).absolute()) if "://" not in name else name for name in start.recipe.checkpoint)
    return RunHeader(
        recipe=start.recipe.model_copy(update={"checkpoint": files}),
        input=start.spec,
        preprocessing=start.preprocessing,
        classes=start.classes,
        processes=job.world.size,
        steps_per_epoch=job.loader.sampler.steps_per_epoch,
        table=table,
    )


def _saving(job: TrainingSetup, student: nn.Module, header: RunHeader) -> TrainingSetup:
    def save(name: str, progress: dict[str, Any] | None) -> None:
        assert job.settings.out is not None
        write_training_checkpoint(
            job.settings.out / f"{name}.pt",
            TrainingCheckpoint(
                header.model_copy(update={"curves": job.curves}), _weights_of(student).state_dict(), progress
            ),
        )

    return replace(job, save=save)


def _check_resumable(before: RunHeader, now: RunHeader) -> None:
    old, new = (header.recipe.model_dump(exclude=_FREE_ON_RESUME) for header in (before, now))
    old_train, new_train = old.pop("train"), new.pop("train")
    changed = [key for key in old if old[key] != new[key]]
    changed += [f"train.{key}" for key in old_train if old_train[key] != new_train[key]]
    changed += ["the number of processes"] * (before.processes != now.processes)
    changed += ["the size of the data"] * (not changed and before.steps_per_epoch != now.steps_per_epoch)
    if changed:
        raise UsageError(f"Cannot resume, because {some(changed)} changed; undo that, or start a run from its best.pt.")
