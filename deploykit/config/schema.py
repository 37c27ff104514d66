"""The recipe. Every flag of `export` is a field here, under the same name."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from deploykit.config.training import TrainingSettings
from deploykit.config.transform_ops import Operator, check_order
from deploykit.config.types import (
    Argument,
    Bits,
    Deviations,
    Means,
    Pattern,
    Patterns,
    Rules,
    Share,
    Size,
    Text,
    Texts,
)
from deploykit.core.inputs import ClipAxes, Layout
from deploykit.core.outputs import Score
from deploykit.core.precision import Quant, Target
from deploykit.core.preprocessing import Alpha, Interpolation
from deploykit.core.sampling import Sampling
from deploykit.core.schema import Spec

DEFAULT_MODEL = "resnet50.a1_in1k"


class CalibrationSettings(Spec):
    images: PositiveInt = Field(128, description="The most inputs of `data` that calibration looks at.")
    generated_images: PositiveInt = Field(64, description="How many images to generate when there is no `data`.")
    held_out: PositiveInt = Field(
        48, description="The most inputs kept out of fitting, to judge it. At most a fifth of `data`."
    )


class GateSettings(Spec):
    kept: Share = Field(0.99, description="With labels: the share of float top-1 that the engine must keep.")
    agreement: Share = Field(0.9, description="Without labels: on what share of inputs it must give float's class.")
    repair: bool = Field(True, description="Whether a shortfall returns layers to float before the gate decides.")
    simulate: bool | None = Field(
        None, description="Whether to measure the simulation's top-1 too. Default: below 8 bits."
    )
    repair_inputs: PositiveInt = Field(128, description="The most inputs of `data` on which those layers are chosen.")


class LayerBits(Spec):
    weights: Bits | None = None
    activations: Bits | None = None


class Recipe(Spec):
    version: Literal[1] = Field(1, description="The recipe format.")
    description: str = Field("", description="One line, shown by `deploykit recipes`.")

    model: str = Field(DEFAULT_MODEL, description="The network.")
    model_args: dict[str, Argument] = Field({}, description="Keyword arguments for the model's factory.")
    num_classes: PositiveInt | None = Field(None, description="Size of the classifier.")
    labels: Path | tuple[Text, ...] | None = Field(None, description="Class names: a file, or a list.")
    pretrained: bool = Field(
        True, description="Whether to start from the source's weights when there is no checkpoint."
    )

    checkpoint: Texts = Field((), description="Files or URLs to load, in order, in place of pretrained weights.")
    checkpoint_key: str | None = Field(None, description="Which set of weights to take, where a file holds several.")
    ema: bool = Field(False, description="Take the EMA weights, not the raw ones.")
    rename: Rules = Field((), description="Rewrites keys: a regular expression, and its replacement.")
    ignore: Texts = Field((), description="Regular expressions of keys to leave out.")
    drop_mismatched: bool = Field(False, description="Leave out tensors of another shape than the model's.")
    allow_pickle: bool = Field(False, description="Run the code in a checkpoint. Refused inside a recipe file.")
    allow_random_weights: bool = Field(False, description="Export even if some weights were never loaded.")

    transform_ops: Annotated[tuple[Operator, ...], AfterValidator(check_order)] = Field(
        (), description="PaddleClas's form of preprocessing, in place of the model's own."
    )
    input_size: Size | None = Field(None, description="Height and width that the network takes.")
    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Field(
        None, description="Before the centre crop: the shorter side, or an exact height and width."
    )
    interpolation: Interpolation | None = Field(None, description="The resize filter.")
    antialias: bool | None = Field(None, description="Whether the filter widens when it shrinks, as Pillow's does.")
    channel_order: Literal["rgb", "bgr"] | None = Field(
        None, description="As in training; also the order of `mean` and `std`."
    )
    alpha: Alpha | None = Field(
        None,
        description="What shows behind transparent parts: white (the default) or black, or `drop` to ignore alpha.",
    )
    mean: Means | None = Field(
        None, description="For each channel, on a scale of 0 to 1. One value means a one-channel model."
    )
    std: Deviations | None = Field(None, description="For each channel, on a scale of 0 to 1.")
    transform: str | None = Field(
        None, description="`file.py:name` of your own evaluation transform, which the front ends are checked against."
    )
    layout: Layout = Field("uint8_nhwc", description="What the graphs take. `float_nchw` is already normalised.")
    max_batch: PositiveInt = Field(32, description="The largest batch of one engine call. Larger ones are split.")
    sampling: Sampling = Field(Sampling(), description="Which frames of a video are classified.")
    clip_axes: ClipAxes | None = Field(
        None, description="For a model of your own that takes clips: its axes after the batch, `cthw` or `tchw`."
    )
    score: Score | None = Field(None, description="What turns logits into scores. Softmax, unless the model says.")

    quant: Quant = Field("none", description="How to quantize.")
    target: Target = Field("cpu", description="Whose number grid calibration and PACT fit.")
    bits: Bits = Field(8, description="Width of weights and activations, from 2 to 8.")
    weight_bits: Bits | None = Field(None, description="Width of the weights, in place of `bits`.")
    activation_bits: Bits | None = Field(None, description="Width of the layers' inputs, in place of `bits`.")
    keep_ends: bool = Field(True, description="Whether the first and last layers stay at 8 bits.")
    layer_bits: dict[Pattern, Bits | LayerBits] = Field(
        {}, description="For layers whose name matches a regular expression: a width, or `weights` and `activations`."
    )
    keep_float: Patterns = Field((), description="Regular expressions of layers that are not quantized.")
    data: Path | None = Field(None, description="Inputs for calibration and training. PACT needs no labels.")
    val: Path | None = Field(None, description="Inputs on which the compiled engine is measured against float.")
    calib: Path | None = Field(None, description="A calibration table: a file, a bundle, or the name of a shipped one.")
    calibration: CalibrationSettings = CalibrationSettings()
    gate: GateSettings = GateSettings()
    train: TrainingSettings = TrainingSettings()

    seed: NonNegativeInt = Field(0, description="Seeds every random choice.")
    device: str = Field("auto", description="Where calibration and training run: auto, cpu or cuda:N.")
    out: Path = Field(Path("bundle"), description="The bundle to write.")

    @property
    def has_few_bits(self) -> bool:
        return min(self.weight_bits or self.bits, self.activation_bits or self.bits) < 8 or bool(self.layer_bits)

    @property
    def is_int8(self) -> bool:
        return self.quant in ("ptq", "pact")
