"""`deploykit.train`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from torch import nn

from deploykit.api.arguments import Settings, StrPath, keywords_of, recipe_and_objects
from deploykit.api.qat import qat_module_in
from deploykit.common.datasets.python_data import Data
from deploykit.compiler.training.train import TrainingResult, run_training
from deploykit.errors import UsageError
from deploykit.spelling import flag

_OF_THE_TRAIN_SECTION = ("epochs", "batch_size", "lr", "out")


def train(
    recipe: StrPath | None = None,
    *,
    model: str | nn.Module | None = None,
    checkpoint: StrPath | Sequence[StrPath] | None = None,
    allow_pickle: bool | None = None,
    num_classes: int | None = None,
    labels: StrPath | Sequence[str] | None = None,
    data: Data | None = None,
    val: Data | None = None,
    quant: Literal["none", "pact"] | None = None,
    bits: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    device: str | None = None,
    set: Settings = (),
    out: StrPath | None = None,
    resume: bool = False,
    **fields: Any,
) -> TrainingResult:
    """Fine-tunes a model in float or with PACT, in deploykit's own loop. For a loop of your own, see `prepare_qat`.

    The keywords that are not listed here are those of `export`.

    Args:
        data: Inputs to train on. A Dataset or a DataLoader is drawn from once, so augment with `train.augment`.
        val: Inputs that choose the best checkpoint. Default: a part of `data` is held out.
        epochs, batch_size, lr: The fields of the recipe's `train` section.
        out: The folder for checkpoints and TensorBoard. Default: `runs/` and the recipe's name.
        resume: Go on from the run's `last.pt`.

    Raises:
        DeploykitError: The loss is not finite, or a signal stopped the run, which `resume` then continues.

    Example:
        >>> result = train(model="resnet18.a1_in1k", num_classes=5, data="flowers/", epochs=3)
        >>> export(checkpoint=result.checkpoint, quant="ptq", data="flowers/")
    """
    keywords = keywords_of(locals())
    if isinstance(recipe, nn.Module):
        raise UsageError("The first argument of train is a recipe; give the module as `model`.")
    if qat_module_in(model) is not None:
        raise UsageError(
            "A module from prepare_qat trains in your own loop; "
            f"give train the float one, with {flag('quant', 'pact')}."
        )
    del keywords["resume"]
    section = {name: keywords.pop(name) for name in _OF_THE_TRAIN_SECTION if name in keywords}
    if section:
        keywords["train"] = dict(keywords.get("train", {})) | section
    built, given = recipe_and_objects(keywords, trains=True)
    return run_training(built, resume, Path("runs", Path(recipe or "train").stem), given)
