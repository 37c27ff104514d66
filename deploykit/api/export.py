"""`deploykit.export`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from deploykit.api.arguments import Settings, StrPath, keywords_of, recipe_and_objects
from deploykit.api.qat import qat_module_in, recipe_and_objects_of_qat
from deploykit.common.core.outputs import BoxLayout
from deploykit.common.core.precision import Quant, Target
from deploykit.common.core.preprocessing import Alpha, Interpolation, PadAt
from deploykit.common.datasets.python_data import Data
from deploykit.compiler.export.steps import run_export
from deploykit.compiler.sources.source import Transform
from deploykit.runtime.checks.own_metric import MetricFunction


def export(
    model: StrPath | nn.Module | None = None,
    *,
    checkpoint: StrPath | Sequence[StrPath] | None = None,
    checkpoint_key: str | None = None,
    ema: bool | None = None,
    ignore: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | Sequence[str] | None = None,
    drop_mismatched: bool | None = None,
    allow_pickle: bool | None = None,
    allow_random_weights: bool | None = None,
    num_classes: int | None = None,
    labels: StrPath | Sequence[str] | None = None,
    reduce_labels: bool | None = None,
    task: str | None = None,
    head: str | int | None = None,
    box_layout: BoxLayout | None = None,
    threshold: float | None = None,
    quant: Quant | None = None,
    bits: int | None = None,
    target: Target | None = None,
    calib: StrPath | None = None,
    data: Data | None = None,
    val: Data | None = None,
    accelerate: bool | None = None,
    search_minutes: float | None = None,
    student: StrPath | None = None,
    keep: float | None = None,
    strict: bool | None = None,
    baseline: StrPath | None = None,
    metric: MetricFunction | None = None,
    transform: str | Transform | None = None,
    input_size: int | tuple[int, int] | None = None,
    resize: int | tuple[int, int] | None = None,
    resize_to: int | tuple[int, int] | None = None,
    letterbox: bool | None = None,
    pad_at: PadAt | None = None,
    pad_colour: tuple[int, int, int] | None = None,
    tile: bool | None = None,
    tile_overlap: float | None = None,
    interpolation: Interpolation | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    alpha: Alpha | None = None,
    max_batch: int | None = None,
    device: str | None = None,
    recipe: StrPath | None = None,
    set: Settings = (),
    out: StrPath | None = None,
    **fields: Any,
) -> Path:
    """Turns a model into a bundle, quantizes it if asked, and checks the result against the model.

    Each keyword is the flag of `deploykit export` that has its name, and `deploykit export --help` describes it. None
    leaves the recipe's value or the default. These take more than their flags, or need care:

    Args:
        model: A name, an ONNX file, or a module, which is copied. One from `prepare_qat` is exported as it was trained.
        allow_pickle: Run the code in a checkpoint. Only for files that you trust.
        labels: The class names, or a file of them.
        quant: `none` (the default), `fp16`, `ptq` to calibrate, or `pact` to train as well.
        data: Inputs to calibrate and train on, which need no labels: a path, a Dataset, a DataLoader, a list or an
            array, of images or of normalised tensors.
        val: Labelled inputs for the accuracy gate, in any of those forms.
        metric: A function of the labels and the scores, as in scikit-learn, which the gate then judges too. Higher
            must be better.
        transform: Your evaluation transform, from a PIL image to a tensor, which the front ends are checked against.
            A torchvision or albumentations pipeline also gives the preprocessing.
        set: Any fields of the recipe, as `{"train.steps": 100}`. They override the keywords, which override `recipe`.
        **fields: Any other top-level field of a recipe, such as `keep_float` or `seed`.

    Returns:
        The path of the bundle, by default `./bundle`. `verify(path).accuracy` is what the export measured.

    Raises:
        GateError: A stage check or the accuracy gate failed. A bundle that was there before is left in place.

    Example:
        >>> export("resnet18.a1_in1k", quant="ptq", data="photos/", val="val/", out="bundle")
    """
    keywords = keywords_of(locals())
    if (trained := qat_module_in(model)) is not None:
        return run_export(*recipe_and_objects_of_qat(trained, keywords))
    return run_export(*recipe_and_objects(keywords))
