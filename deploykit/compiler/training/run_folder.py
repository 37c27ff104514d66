"""The folder of a training run: who may write to it, what its checkpoints hold, and whether it can be resumed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from deploykit.common.config.schema import Recipe
from deploykit.common.config.training import TrainingSettings
from deploykit.common.config.traits import Trait, fields_with
from deploykit.common.datasets.overlap import record_of
from deploykit.compiler.checkpoints.fetching import storable
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.planning.training_checkpoints import RunHeader, TrainingCheckpoint, read_training_checkpoint
from deploykit.compiler.quant.table import CalibrationTable
from deploykit.compiler.training.data import FittingData
from deploykit.compiler.training.samplers import Sampler
from deploykit.errors import UsageError, join_first, writing
from deploykit.spelling import flag

log = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps every other run out of the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another run is writing to {folder}; wait for it, or set train.out.") from None
    with held, writing(folder, f"go on with {flag('resume', True)}"):
        yield


def checkpoint_to_resume(folder: Path, resume: bool) -> TrainingCheckpoint | None:
    """Returns the checkpoint to go on from, or None to start anew. Refuses to start over what was learned."""
    last, best = folder / "last.pt", folder / "best.pt"
    if last.exists():
        if not resume:
            raise UsageError(f"{folder} holds an earlier run; go on with `deploykit train --resume`, or set train.out.")
        saved = read_training_checkpoint(str(last))
        if saved is None or saved.progress is None:
            raise UsageError(f"{last} is not the last.pt of a run of deploykit; set train.out to start a new run.")
        return saved
    if best.exists():
        saved = read_training_checkpoint(str(best))
        if saved is None or not saved.header.is_untrained:
            raise UsageError(
                f"{folder} holds a best.pt but no last.pt to resume; set another train.out, "
                f"and give {flag('checkpoint', str(best))} to start from its weights."
            )
        log.info("The run in %s was stopped before its first step, so it starts again.", folder)
    elif resume:
        raise UsageError(f"There is no run to resume in {folder}; leave out {flag('resume', True)} to start one.")
    return None


def header_of(
    plan: Plan, model: PreparedModel, data: FittingData, sampler: Sampler, table: CalibrationTable | None
) -> RunHeader:
    settled = {
        "checkpoint": tuple(map(storable, plan.recipe.checkpoint)),  # an export needs the start of a PACT run
        "task": model.task.name,
        "score": model.task.meaning.score,
        "sampling": model.sampling,
    }
    return RunHeader(
        recipe=plan.recipe.model_copy(update=settled),
        input=model.spec,
        preprocessing=model.preprocessing,
        classes=model.classes,
        processes=sampler.world,
        steps_per_epoch=sampler.steps_per_epoch,
        table=table,
        trained_on=record_of([] if data.generated else [data.fit, *data.mixed], plan.trained_on),
        module=None if plan.given.model is None else model.origin.name,
    )


def check_resumable(before: RunHeader, now: RunHeader) -> None:
    old, new = _settings_of(before), _settings_of(now)
    if old["task"] == "auto" and new["task"] == "classification":  # deploykit 0.1 had no other, and recorded none
        old["task"] = new["task"]
    old_train, new_train = old.pop("train"), new.pop("train")
    changed = [key for key in old if old[key] != new[key]]
    changed += [f"train.{key}" for key in old_train if old_train[key] != new_train[key]]
    if before.processes != now.processes:
        changed.append("the number of processes")
    if not changed and before.steps_per_epoch != now.steps_per_epoch:
        changed.append("the size of the data")
    if changed:
        raise UsageError(
            f"Cannot resume, because {join_first(changed)} changed; undo that, or start a run from its best.pt."
        )


def _settings_of(header: RunHeader) -> dict[str, Any]:
    """Returns what a resumed run must not change. A token may have been renewed, so a URL counts without it."""
    free: Any = dict.fromkeys(fields_with(Trait.FREE_ON_RESUME, Recipe), True)
    settings = header.recipe.model_dump(exclude=free | {"train": fields_with(Trait.FREE_ON_RESUME, TrainingSettings)})
    return settings | {"checkpoint": [address.partition("#")[0] for address in settings["checkpoint"]]}
