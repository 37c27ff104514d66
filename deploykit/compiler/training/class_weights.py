"""The factor on each class's loss."""

import numpy as np
import torch
from torch import Tensor

from deploykit.common.config.training import TrainingSettings
from deploykit.common.core.annotations import VOID
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.tasks.base import Task
from deploykit.errors import UsageError


def class_weights(settings: TrainingSettings, task: Task, data: Dataset) -> Tensor | None:
    """`balanced` makes all classes count alike. For tags, it makes the inputs with a tag count like those without."""
    wanted, count = settings.class_weights, len(task.classes.labels)
    if wanted is None:
        return None
    if not count:
        raise UsageError("train.class_weights has no use for embeddings; use train.sampler: pk, which draws evenly.")
    if settings.distill == 1:
        raise UsageError("train.class_weights weighs the labels, which this run does not use; lower train.distill.")
    if wanted != "balanced":
        if len(wanted) != count:
            raise UsageError(
                f"train.class_weights has {len(wanted)} numbers; give one for each of the {count} classes."
            )
        return torch.tensor(wanted, dtype=torch.float32)

    if task.label_kind == "mask":
        pixels = sum(np.bincount(mask.read().ravel() - VOID, minlength=count + 1)[1:] for mask in data.labels or ())
        return torch.tensor(np.sum(pixels) / (count * np.maximum(pixels, 1)), dtype=torch.float32)
    labels = np.array(data.labels)
    if task.label_kind == "tags":
        present = labels.sum(axis=0, dtype=np.float64)
        weights = np.maximum(len(labels) - present, 1) / np.maximum(present, 1)
    else:
        weights = len(labels) / (count * np.maximum(np.bincount(labels, minlength=count), 1))
    return torch.tensor(weights, dtype=torch.float32)
