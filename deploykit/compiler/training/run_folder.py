"""The folder of a training run: who may write to it, and what an earlier run left there."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from deploykit.compiler.planning.training_checkpoints import TrainingCheckpoint, read_training_checkpoint
from deploykit.errors import UsageError, writing
from deploykit.spelling import flag

log = logging.getLogger(__name__)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps every other run out of the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another run is writing to {folder}; wait for it, or set train.out.") from None
    with held, writing(folder, f"go on with {flag('resume', True)}"):
        yield


def last_of(folder: Path, resume: bool) -> TrainingCheckpoint | None:
    """The checkpoint to go on from, or None to start anew. Refuses to start over what was learned."""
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
