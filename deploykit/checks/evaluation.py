"""Runs a dataset through a cascade, from file bytes, and keeps what the task's metrics need."""

import logging
from collections.abc import Sequence

from deploykit.datasets.dataset import Dataset
from deploykit.errors import InputError
from deploykit.host.progress import track
from deploykit.inference.cascade import Answered, Cascade
from deploykit.inference.streaming import AtRest
from deploykit.inference.workers import Workers
from deploykit.tasks.base import Decision, Label, Task

log = logging.getLogger(__name__)


def decide_all(cascade: Cascade, data: Dataset) -> list[Decision | None]:
    """The decision for each input. One that fails is named in a warning, and gets None."""

    def decide(_: Sequence[str], answered: Sequence[Answered]) -> Sequence[Decision]:
        return cascade.task.decide([each.answer for each in answered])

    decisions: list[Decision | None] = []
    workers = Workers(cascade)
    try:
        outcomes = workers.stream(AtRest(data), decide)
        for outcome in track(outcomes, f"Evaluating {cascade.engine.precision}", len(data)):
            if isinstance(outcome, InputError):
                log.warning("%s", outcome)
                decisions.append(None)
            else:
                decisions.append(outcome)
    finally:
        workers.close(cancel=True)
    return decisions


def warn_of_doubtful_labels(
    who: str, task: Task, decisions: Sequence[Decision | None], labels: Sequence[Label]
) -> None:
    """`who` is the subject of the warning, such as "The float model"."""
    if doubt := task.doubt_about_labels(decisions, labels):
        log.warning("%s %s", who, doubt)
