"""The parts of a recipe that say which model to load and what it takes. Loading needs no other part."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from deploykit.common.config.transform_ops import Operator, check_order
from deploykit.common.config.types import Argument, Deviations, Means, Rules, Share, Size, Text, Texts
from deploykit.common.core.inputs import ClipAxes, Layout
from deploykit.common.core.outputs import Background, BoxFormat, Score, TaskName
from deploykit.common.core.preprocessing import Alpha, Interpolation, Level
from deploykit.common.core.sampling import Sampling
from deploykit.common.core.schema import Spec

DEFAULT_MODEL = "resnet50.a1_in1k"


class WeightSettings(Spec):
    """Which checkpoints are loaded, and which of their tensors."""

    checkpoint: Texts = Field((), description="Files or URLs to load, in order, in place of pretrained weights.")
    checkpoint_key: str | None = Field(None, description="Which set of weights to take, where a file holds several.")
    ema: bool = Field(False, description="Take the EMA weights, not the raw ones.")
    rename: Rules = Field((), description="Rewrites keys: a regular expression, and its replacement.")
    ignore: Texts = Field((), description="Regular expressions of keys to leave out.")
    drop_mismatched: bool = Field(False, description="Leave out tensors of another shape than the model's.")
    allow_pickle: bool = Field(False, description="Run the code in a checkpoint. Refused inside a recipe file.")
    allow_random_weights: bool = Field(False, description="Export even if some weights were never loaded.")


class ModelSettings(WeightSettings):
    """Which network is built, and what its outputs mean."""

    model: str = Field(DEFAULT_MODEL, description="The network.")
    model_args: dict[str, Argument] = Field({}, description="Keyword arguments for the model's factory.")
    num_classes: NonNegativeInt | None = Field(
        None, description="Size of the classifier. 0 removes it, for embeddings."
    )
    labels: Path | tuple[Text, ...] | None = Field(None, description="Class names: a file, or a list.")
    pretrained: bool = Field(
        True, description="Whether to start from the source's weights when there is no checkpoint."
    )
    sampling: Sampling = Field(Sampling(), description="Which frames of a video are classified.")
    clip_axes: ClipAxes | None = Field(
        None, description="For a model of your own that takes clips: its axes after the batch, `cthw` or `tchw`."
    )
    score: Score | None = Field(
        None, description="What turns logits into scores. By default, what the task and the model call for."
    )
    task: Literal["auto"] | TaskName = Field("auto", description="What the outputs mean.")
    head: Text | None = Field(None, description="The name or index of the output to use, where the model has several.")
    threshold: Share | None = Field(
        None, description="The least score of a yes, a tag, a box or a foreground pixel. Default: 0.5."
    )
    box_format: BoxFormat | None = Field(
        None, description="For a detector of your own: `xyxy`, `cxcywh` or `xywh`. Corners are recognised."
    )
    background: Background | None = Field(
        None, description="For a detector of your own: whether the `first` or `last` score, or `none`, is no object."
    )
    nms: Share | None = Field(
        None, description="The IoU of non-maximum suppression; 1 is off. Default: the detector's own, or 0.5."
    )
    reduce_labels: bool | None = Field(
        None, description="Whether masks count their classes from 1, with 0 for void. Default: what the masks show."
    )

    @property
    def class_count(self) -> int | None:
        """How many classes the user has said that there are, if that needs no file."""
        return len(self.labels) if isinstance(self.labels, tuple) else self.num_classes or None

    @property
    def wants_no_head(self) -> bool:
        """Whether a library's classifier is to be built without its last layer."""
        if self.num_classes is not None:
            return self.num_classes == 0
        return self.model_args.get("num_classes", 0 if self.task == "embedding" else None) == 0


class InputSettings(Spec):
    """What the network takes, and how a photo becomes that. A field of None leaves the model's own setting."""

    transform_ops: Annotated[tuple[Operator, ...], AfterValidator(check_order)] = Field(
        (), description="PaddleClas's form of preprocessing, in place of the model's own."
    )
    input_size: Size | None = Field(None, description="Height and width that the network takes.")
    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Field(
        None, description="Before the centre crop: the shorter side, or an exact height and width."
    )
    resize_to: Size | None = Field(
        None, description="Stretch to this height and width. It is also the input size, unless `input_size` crops it."
    )
    letterbox: bool | None = Field(None, description="Fit inside the input size, and pad equally on both sides.")
    pad_colour: tuple[Level, Level, Level] | None = Field(
        None, description="Red, green and blue of the padding, from 0 to 255. Black with `letterbox`."
    )
    interpolation: Interpolation | None = Field(None, description="The resize filter.")
    antialias: bool | None = Field(None, description="Whether the filter widens when it shrinks, as Pillow's does.")
    channel_order: Literal["rgb", "bgr"] | None = Field(
        None, description="As in training; also the order of `mean` and `std`."
    )
    alpha: Alpha | None = Field(
        None,
        description="What shows behind transparent parts; `drop` ignores alpha. Default: the transform's, or `drop`.",
    )
    mean: Means | None = Field(
        None, description="For each channel, on a scale of 0 to 1. One value means a one-channel model."
    )
    std: Deviations | None = Field(None, description="For each channel, on a scale of 0 to 1.")
    transform: str | None = Field(
        None,
        description="`file.py:name` of your own evaluation transform, which the front ends are checked against. "
        "A torchvision or albumentations pipeline also gives the settings.",
    )
    layout: Layout = Field("uint8_nhwc", description="What the graphs take. `float_nchw` is already normalised.")
    max_batch: PositiveInt = Field(
        32,
        description="The largest batch of one engine call. Larger ones are split. "
        "128 images with `target: gpu`, and 8 for boxes and masks.",
    )
