"""The objective of each task that reads one tensor. A detector's reads two, so `meaning/locating.py` makes it."""

from deploykit.common.core.outputs import Meaning
from deploykit.compiler.objectives.base import Objective
from deploykit.compiler.objectives.classification import BinaryObjective, ClassificationObjective, MultiLabelObjective
from deploykit.compiler.objectives.embedding import EmbeddingObjective
from deploykit.compiler.objectives.heads import HeadPath
from deploykit.compiler.objectives.regression import RegressionObjective
from deploykit.compiler.objectives.segmentation import SegmentationObjective

_OBJECTIVES: dict[str, type[Objective]] = {
    "classification": ClassificationObjective,
    "binary": BinaryObjective,
    "multilabel": MultiLabelObjective,
    "embedding": EmbeddingObjective,
    "segmentation": SegmentationObjective,
    "regression": RegressionObjective,
}


def make_objective(meaning: Meaning, head: HeadPath = ()) -> Objective:
    return _OBJECTIVES[meaning.task](meaning, head)
