"""The objective of each task that reads one tensor. A detector's reads two, so `preparing/locating.py` makes it."""

from deploykit.core.outputs import Meaning, TaskName
from deploykit.objectives.base import Objective
from deploykit.objectives.binary import BinaryObjective
from deploykit.objectives.classification import ClassificationObjective
from deploykit.objectives.embedding import EmbeddingObjective
from deploykit.objectives.heads import HeadPath
from deploykit.objectives.multilabel import MultiLabelObjective
from deploykit.objectives.segmentation import SegmentationObjective

_OBJECTIVES: dict[TaskName, type[Objective]] = {
    "classification": ClassificationObjective,
    "binary": BinaryObjective,
    "multilabel": MultiLabelObjective,
    "embedding": EmbeddingObjective,
    "segmentation": SegmentationObjective,
}


def make_objective(meaning: Meaning, head: HeadPath = ()) -> Objective:
    return _OBJECTIVES[meaning.task](meaning, head)
