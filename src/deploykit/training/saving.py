"""Training checkpoints. Stored data: a change here needs a new format version and a migration.

A checkpoint is a dict that `torch.load(weights_only=True)` reads:

    format, format_version
    header     JSON: the recipe, and the input, preprocessing and classes that it settled on
    model      float training: the model's state_dict
    student    PACT: the simulation's state_dict, with its thresholds
    progress   in `last.pt` only: the step and the optimizers
"""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, ValidationError
from torch import Tensor

from deploykit.atomic import write_atomically
from deploykit.checkpoints.reading import load_content
from deploykit.config.schema import Recipe
from deploykit.errors import ModelError
from deploykit.quant.table import Table
from deploykit.spec import Classes, InputSpec, Preprocessing, Spec
from deploykit.training.monitor import Curves

FORMAT = "deploykit-training"
FORMAT_VERSION = 1


class Header(Spec):
    recipe: Recipe
    input: InputSpec
    preprocessing: Preprocessing
    classes: Classes
    processes: int
    steps_per_epoch: int
    table: Table | None = None
    """For PACT: the calibrated start, which names the float weights that the student came from."""
    curves: Curves = Field(default_factory=dict)


@dataclass(frozen=True)
class Saved:
    header: Header
    state: dict[str, Tensor]
    progress: dict[str, Any] | None


def write_saved(path: Path, saved: Saved) -> None:
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "header": saved.header.model_dump_json(exclude_none=True),
        "student" if saved.header.table else "model": {key: tensor.cpu() for key, tensor in saved.state.items()},
        "progress": saved.progress,
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_atomically(path, buffer.getvalue())


def read_saved(address: str, allow_pickle: bool = False) -> Saved | None:
    """None for a checkpoint that deploykit did not write."""
    content, _ = load_content(address, allow_pickle)
    if not isinstance(content, dict) or not isinstance(content.get("format"), str) or content["format"] != FORMAT:
        return None
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise ModelError(f"{address} has format {version}, and this deploykit reads {FORMAT_VERSION}; upgrade it.")
    try:
        header = Header.model_validate_json(content["header"])
        return Saved(header, content["student" if header.table else "model"], content.get("progress"))
    except (KeyError, ValidationError) as error:
        raise ModelError(f"The training checkpoint {address} is damaged: its header does not fit it.") from error
