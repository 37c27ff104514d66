"""What a Python caller hands over as objects, which a recipe cannot hold."""

from dataclasses import dataclass

from torch import nn

from deploykit.common.datasets.python_data import PythonData
from deploykit.compiler.planning.training_checkpoints import TrainingCheckpoint
from deploykit.compiler.sources.source import Transform
from deploykit.runtime.checks.own_metric import MetricFunction


@dataclass(frozen=True)
class Given:
    """Each takes the place of the recipe's field of the same name."""

    model: nn.Module | None = None
    transform: Transform | None = None
    data: PythonData | None = None
    val: PythonData | None = None
    metric: MetricFunction | None = None
    trained: TrainingCheckpoint | None = None
    """The state of a module that `prepare_qat` made, in place of a PACT checkpoint."""


NOTHING = Given()
