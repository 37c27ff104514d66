"""Runs a dataset through a cascade, from file bytes, and keeps what the task's metrics need."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from deploykit.common.datasets.dataset import Dataset
from deploykit.common.host.progress import track
from deploykit.common.tasks.base import Answer, Decision, Decisions, Label, Task
from deploykit.errors import InputError
from deploykit.results import Prediction
from deploykit.runtime.inference.cascade import Answered, Cascade
from deploykit.runtime.inference.streaming import AtRest
from deploykit.runtime.inference.workers import Workers

log = logging.getLogger(__name__)

_MIN_INPUTS = 48  # that are judged however long they take


class Lead(NamedTuple):
    """What is counted of a result to watch for drift: mainly its first prediction."""

    class_index: int
    """It is -1, with a score of 0, if the result has no prediction."""
    score: float
    variant: str
    brightness: float


def leads_of(task: Task, answered: Sequence[Answered]) -> list[Lead]:
    leads = []
    for each, shown in zip(answered, task.show([each.answer for each in answered], topk=1), strict=True):
        first = shown.predictions[0] if shown.predictions else Prediction(-1, "", 0)
        leads.append(Lead(first.index, first.score, each.variant, each.brightness))
    return leads


class ModelRun(NamedTuple):
    """What one model made of a dataset."""

    task: Task
    decisions: list[Decision | None]
    """One for each input; None where it failed."""
    answers: list[Answer | None]
    """Empty unless they were asked for."""
    leads: dict[int, Lead]
    """By the position of each input that was answered."""

    @property
    def answered_by(self) -> Counter[str]:
        """How many of the inputs each variant answered."""
        return Counter(lead.variant for lead in self.leads.values())

    def subset(self, positions: Sequence[int]) -> "ModelRun":
        answers = [self.answers[position] for position in positions] if self.answers else []
        leads = {new: self.leads[old] for new, old in enumerate(positions) if old in self.leads}
        return ModelRun(self.task, [self.decisions[position] for position in positions], answers, leads)


def decide_all(cascade: Cascade, data: Dataset, keep_answers: bool = False, seconds: float = math.inf) -> ModelRun:
    """Runs the inputs in order, until they or the `seconds` run out. An input that fails is named in a warning."""
    deadline = time.monotonic() + seconds

    def decide(_: Sequence[str], answered: Sequence[Answered]) -> list[tuple[Decision, Answer, Lead]]:
        answers = [each.answer for each in answered]
        return list(zip(cascade.task.decide(answers), answers, leads_of(cascade.task, answered), strict=True))

    run = ModelRun(cascade.task, [], [], {})
    with closing(Workers(cascade.with_whole_outputs())) as workers:
        outcomes = workers.stream(AtRest(data), decide)
        for outcome in track(outcomes, f"Evaluating {cascade.engine.precision}", len(data)):
            decision = answer = None
            if isinstance(outcome, InputError):
                log.warning("%s", outcome)
            else:
                decision, answer, run.leads[len(run.decisions)] = outcome
            run.decisions.append(decision)
            if keep_answers:
                run.answers.append(answer)
            if len(run.decisions) >= _MIN_INPUTS and time.monotonic() > deadline:
                break
    return run


def class_names(task: Task, data: Dataset) -> Sequence[str]:
    """Returns the names of the classes. A model that gives embeddings has none, so there the data names its own."""
    return task.classes.labels or data.label_names


def warn_of_doubtful_labels(who: str, task: Task, decisions: Decisions, labels: Sequence[Label]) -> None:
    """Warns if the scores suggest a mix-up of labels. `who` is the warning's subject, such as "The float model"."""
    if doubt := task.doubt_about_labels(decisions, labels):
        log.warning("%s %s", who, doubt)
