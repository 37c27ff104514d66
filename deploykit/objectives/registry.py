"""The objective that goes with each task."""

from deploykit.core.outputs import Score
from deploykit.objectives.base import Objective
from deploykit.objectives.classification import ClassificationObjective
from deploykit.tasks.base import TaskName

_OBJECTIVES = {"classification": ClassificationObjective}


def make_objective(task: TaskName, score: Score) -> Objective:
    return _OBJECTIVES[task](score)
