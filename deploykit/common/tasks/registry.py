"""From what a bundle stores about its task to the object that does it."""

from deploykit.common.core.classes import Classes
from deploykit.common.core.outputs import Meaning
from deploykit.common.tasks.base import Task
from deploykit.common.tasks.binary import Binary
from deploykit.common.tasks.classification import Classification
from deploykit.common.tasks.detection import Detection
from deploykit.common.tasks.embedding import Embedding
from deploykit.common.tasks.multilabel import MultiLabel
from deploykit.common.tasks.regression import Regression
from deploykit.common.tasks.segmentation import Segmentation
from deploykit.common.tasks.thresholds import ThresholdTask
from deploykit.errors import UsageError
from deploykit.spelling import flag

_TASKS: tuple[type[Task], ...] = (Classification, Binary, MultiLabel, Embedding, Detection, Segmentation, Regression)
TASKS: dict[str, type[Task]] = {task.name: task for task in _TASKS}


def make_task(classes: Classes, meaning: Meaning) -> Task:
    """Makes the task of a meaning. Raises UsageError for a threshold that the task has no use for."""
    task = TASKS[meaning.task](classes, meaning)
    if meaning.threshold is not None and not _marks_a_foreground(task):
        with_threshold(task)
    return task


def _marks_a_foreground(task: Task) -> bool:
    return isinstance(task, Segmentation) and len(task.classes.labels) == 2


def with_threshold(task: Task) -> ThresholdTask:
    """Returns the task if it keeps the scores from which a threshold can be picked, and else raises UsageError."""
    if _marks_a_foreground(task):
        raise UsageError(
            "A segmenter's threshold cannot be picked; "
            f"measure some with {flag('threshold')}, and {flag('save', True)} one."
        )
    if not isinstance(task, ThresholdTask):
        advice = "leave it out"
        is_classifier = isinstance(task, Classification)
        if is_classifier and len(task.classes.labels) == 2:
            advice = f"export it with {flag('task', 'binary')}"
        elif is_classifier:
            advice += f", or export with {flag('task', 'multilabel')} if an input can have several classes"
        raise UsageError(
            "A threshold is for binary, multilabel and detection models, and for segmenters of two classes, and this "
            f"one's task is {task.name}; {advice}."
        )
    return task
