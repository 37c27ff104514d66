"""Training checkpoints. Stored data: a change here needs a new format version and a migration.

A checkpoint is a dict that `torch.load(weights_only=True)` reads:

    format, format_version
    header     JSON: the recipe, and the input, preprocessing and classes that it settled on
    model      float training: the model's state_dict
    student    PACT: the simulation's state_dict, with its thresholds
    progress   in `last.pt` only: the step and the optimizers
"""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from pydantic import Field
from torch import Tensor

from deploykit.common.config.schema import Recipe
from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.schema import Spec
from deploykit.common.host.scratch import write_atomically
from deploykit.compiler.checkpoints.reading import load_content
from deploykit.compiler.quant.table import CalibrationTable
from deploykit.errors import ModelError

FORMAT = "deploykit-training"
FORMAT_VERSION = 3
"""The defaults of newer fields are what the earlier formats meant. `Simulation` migrates an earlier student."""

Curves: TypeAlias = dict[str, list[tuple[int, float]]]
"""For each quantity of a run, such as the training loss, its value at some of the steps."""


class RunHeader(Spec):
    recipe: Recipe
    input: InputSpec
    preprocessing: Preprocessing
    classes: Classes
    processes: int
    steps_per_epoch: int
    table: CalibrationTable | None = None
    """For PACT: the calibrated start, which names the float weights that the student came from."""
    curves: Curves = Field(default_factory=dict)
    trained_on: str = ""
    """The inputs that this run and those before it have fitted on, as `datasets/overlap.py` records them."""
    module: str | None = None
    """The class of the module that was trained, if it was given as an object. The recipe then names no model."""

    @property
    def is_untrained(self) -> bool:
        """Whether it was saved before the first step, when only the start had been evaluated."""
        return "training loss" not in self.curves and [step for step, _ in self.curves.get("held-out loss", ())] == [0]


@dataclass(frozen=True)
class TrainingCheckpoint:
    header: RunHeader
    state: dict[str, Tensor]
    progress: dict[str, Any] | None

    @property
    def is_pact(self) -> bool:
        return self.header.table is not None


def write_training_checkpoint(path: Path, saved: TrainingCheckpoint) -> None:
    header = saved.header.model_dump(exclude_none=True)
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        # Not pydantic's JSON, which refuses a path that is not UTF-8.
        "header": json.dumps(header, default=str),
        "student" if saved.header.table else "model": {key: tensor.cpu() for key, tensor in saved.state.items()},
        "progress": saved.progress,
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getvalue())


def read_training_checkpoint(address: str, allow_pickle: bool = False) -> TrainingCheckpoint | None:
    """Reads a checkpoint of `train`. Returns None for one that deploykit did not write."""
    content, _ = load_content(address, allow_pickle)
    if not isinstance(content, dict) or not isinstance(content.get("format"), str) or content["format"] != FORMAT:
        return None
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise ModelError(
            f"{address} has format {version}, and this deploykit reads up to {FORMAT_VERSION}; upgrade it."
        )
    try:
        header = RunHeader.model_validate(json.loads(content["header"]))
        return TrainingCheckpoint(header, content["student" if header.table else "model"], content.get("progress"))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"The training checkpoint {address} is damaged: its header does not fit it.") from error
