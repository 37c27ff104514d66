"""From what a bundle stores about its task to the object that does it."""

from deploykit.core.classes import Classes
from deploykit.core.outputs import Score
from deploykit.tasks.base import Task, TaskName
from deploykit.tasks.classification import Classification

_TASKS = {"classification": Classification}


def make_task(name: TaskName, classes: Classes, score: Score) -> Task:
    return _TASKS[name](classes, score)
