"""The bundle in production, which a new one must also keep up with."""

from pathlib import Path

from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.tasks.base import Task
from deploykit.errors import UsageError
from deploykit.runtime.inference.cascade import Cascade
from deploykit.spelling import flag


def open_baseline(path: Path, task: Task, data: Dataset | None, device: str) -> Cascade:
    """Opens it as `predict` would. Raises UsageError unless the two models can be compared on this data."""
    if data is None or data.all_labels is None:
        raise UsageError(
            f"{flag('baseline')} compares two models' metrics, so it needs labelled data; "
            "give a labelled folder or list."
        )
    bundle = Bundle.open(path)
    theirs = bundle.manifest.make_task()
    if theirs.name != task.name:
        raise UsageError(
            f"The baseline's task is {theirs.name} and this model's is {task.name}; give the same {flag('task')}."
        )
    our_labels, their_labels = task.classes.labels, theirs.classes.labels
    names_differ = task.classes.named and theirs.classes.named and our_labels != their_labels
    if names_differ or len(our_labels) != len(their_labels):
        raise UsageError(
            f"The baseline {path} has other classes than this model; export both with the same {flag('labels')}."
        )
    return Cascade.open(bundle, device=device)
