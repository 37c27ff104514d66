"""What a run stores in its checkpoints, and whether a stored run can be resumed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from deploykit.common.config.schema import Recipe
from deploykit.common.config.training import TrainingSettings
from deploykit.common.config.traits import Trait, fields_with
from deploykit.common.datasets.fingerprints import record_of
from deploykit.compiler.checkpoints.fetching import storable
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.planning.training_checkpoints import RunHeader, TrainingCheckpoint, write_training_checkpoint
from deploykit.compiler.quant.table import CalibrationTable
from deploykit.compiler.training.data import FittingData
from deploykit.compiler.training.loop import TrainingSetup
from deploykit.errors import UsageError, join_first


def header_of(
    plan: Plan, model: PreparedModel, data: FittingData, setup: TrainingSetup, table: CalibrationTable | None
) -> RunHeader:
    settled = {
        "checkpoint": tuple(map(storable, plan.model.checkpoint)),  # an export needs the weights that PACT started from
        "task": model.task.name,
        "score": model.task.meaning.score,
        "sampling": model.sampling,
    }
    return RunHeader(
        recipe=plan.record.model_copy(update=settled),
        input=model.spec,
        preprocessing=model.preprocessing,
        classes=model.classes,
        processes=setup.world.size,
        steps_per_epoch=setup.loader.sampler.steps_per_epoch,
        table=table,
        trained_on=record_of([] if data.generated else [data.fit, *data.mixed], plan.data.trained_on),
        module=None if plan.given.model is None else model.origin.name,
    )


def saving_to(folder: Path, setup: TrainingSetup, weights: nn.Module, header: RunHeader) -> TrainingSetup:
    """The same setup, which now writes the state of `weights` into `best.pt` and `last.pt`."""

    def save(name: str, progress: dict[str, Any] | None) -> None:
        with_curves = header.model_copy(update={"curves": setup.curves})
        write_training_checkpoint(
            folder / f"{name}.pt", TrainingCheckpoint(with_curves, weights.state_dict(), progress)
        )

    return replace(setup, save=save)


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
    """What a resumed run must not change. A token may have been renewed, so a URL counts without it."""
    free: Any = dict.fromkeys(fields_with(Trait.FREE_ON_RESUME, Recipe), True)
    settings = header.recipe.model_dump(exclude=free | {"train": fields_with(Trait.FREE_ON_RESUME, TrainingSettings)})
    return settings | {"checkpoint": [address.partition("#")[0] for address in settings["checkpoint"]]}
