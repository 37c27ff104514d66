"""Says what a file or folder is, when one is given in place of a model's name."""

import os
from pathlib import Path

from deploykit.compiler.checkpoints.archives import SUFFIXES
from deploykit.compiler.checkpoints.file_kinds import GRAPHS, kind_of
from deploykit.compiler.sources import cifar, timm_models
from deploykit.errors import UsageError
from deploykit.spelling import flag


def refuse_a_path(model: str) -> None:
    """Raises UsageError, with what to write instead, if `model` is a file or a folder.

    A model's name wins over a file or folder that happens to be called the same.
    """
    if model in cifar.DEPTHS or timm_models.is_known(model):
        return
    path = Path(model)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        raise UsageError(
            f"{model} is a folder; write hf:{model} if transformers saved it, or local-dir:{model} if timm did."
        )
    is_file = os.path.isfile(path)  # noqa: PTH113
    if is_file and (graph := GRAPHS.get(kind_of(path))):
        raise UsageError(f"{model} is {graph}, which is a finished graph; {_what_export_takes()}.")
    if ":" in model and not is_file:
        return
    if path.suffix == ".py":
        raise UsageError(f"Name the class or function in {model} that makes the model, as in {model}:Net.")
    if path.suffix in (".yaml", ".yml"):
        raise UsageError(f"{model} looks like a recipe; give it as {flag('recipe', model)}.")
    if is_file or model.endswith((*SUFFIXES, ".onnx")):
        raise UsageError(f"{model} names a file, and not a model; {_what_export_takes()}.")


def _what_export_takes() -> str:
    sources = "a timm name, torchvision:NAME, hf:NAME or file.py:factory"
    return f"export takes a model's code and its weights: {sources}, with {flag('checkpoint', like='FILE')}"
