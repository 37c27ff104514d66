"""The parts of a recipe that say which model to load and what it takes. Loading needs no other part."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from deploykit.common.config.traits import SECRET, HoldsPath, Trait, setting
from deploykit.common.config.transform_ops import Operator, check_order
from deploykit.common.config.types import Argument, Deviations, Means, Rules, Share, Size, Text, Texts
from deploykit.common.core.inputs import ClipAxes, Layout
from deploykit.common.core.outputs import Background, BoxFormat, BoxLayout, Score
from deploykit.common.core.preprocessing import Alpha, Interpolation, Level, Overlap, PadAt, SizeRounding
from deploykit.common.core.sampling import Sampling
from deploykit.common.core.schema import Spec
from deploykit.common.tasks.registry import TASKS

DEFAULT_MODEL = "resnet50.a1_in1k"
CODE_PATH = HoldsPath(unless=lambda address: not re.search(r"\.py:|^[^:]*\.(onnx|pt2?|torchscript)$", address))


def _known_task(name: str) -> str:
    if name.lower() not in ("auto", *TASKS):
        raise ValueError(f"it should be one of auto, {', '.join(TASKS)}")
    return name.lower()


class WeightSettings(Spec):
    """Which checkpoints are loaded, and which of their tensors."""

    checkpoint: Texts = setting(
        (), "Files or URLs to load, in order, in place of pretrained weights.", HoldsPath(), SECRET
    )
    checkpoint_key: str | None = setting(
        None, "Which set of weights to take, where a file holds several.", Trait.FILTER
    )
    ema: bool = setting(False, "Take the EMA weights, not the raw ones.", Trait.FILTER)
    rename: Rules = setting((), "Rewrites keys: a regular expression, and its replacement.", Trait.FILTER)
    ignore: Texts = setting((), "Regular expressions of keys to leave out.", Trait.FILTER)
    drop_mismatched: bool = setting(False, "Leave out tensors of another shape than the model's.", Trait.FILTER)
    allow_pickle: bool = setting(
        False, "Run the code in a checkpoint. Refused inside a recipe file.", Trait.FREE_ON_RESUME
    )
    allow_random_weights: bool = setting(False, "Export even if some weights were never loaded.")


class ModelSettings(WeightSettings):
    """Which network is built, and what its outputs mean."""

    model: str = setting(DEFAULT_MODEL, "The network.", Trait.INHERITED, Trait.FIXED_BY_QAT, CODE_PATH, SECRET)
    model_args: dict[str, Argument] = setting(
        {}, "Keyword arguments for the model's factory.", Trait.INHERITED, Trait.FIXED_BY_QAT, SECRET
    )
    num_classes: NonNegativeInt | None = setting(
        None, "Size of the classifier. 0 removes it, for embeddings.", Trait.INHERITED
    )
    labels: Path | tuple[Text, ...] | None = setting(None, "Class names: a file, or a list.", HoldsPath())
    pretrained: bool = setting(True, "Whether to start from the source's weights when there is no checkpoint.")
    sampling: Sampling = setting(Sampling(), "Which frames of a video are classified.")
    clip_axes: ClipAxes | None = setting(
        None, "For a model of your own that takes clips: its axes after the batch, `cthw` or `tchw`.", Trait.INHERITED
    )
    score: Score | None = setting(
        None, "What turns logits into scores. By default, what the task and the model call for.", Trait.INHERITED
    )
    task: Annotated[str, AfterValidator(_known_task)] = setting(
        "auto", f"What the outputs mean. It is one of `auto`, `{'`, `'.join(TASKS)}`.", Trait.INHERITED
    )
    head: Text | None = setting(
        None,
        "The name or index of the output to use, where the model has several.",
        Trait.INHERITED,
        Trait.FIXED_BY_QAT,
    )
    threshold: Share | None = setting(
        None, "The least score of a yes, a tag, a box or a foreground pixel. Default: 0.5.", Trait.FREE_ON_RESUME
    )
    box_format: BoxFormat | None = setting(
        None, "For a detector of your own: `xyxy`, `cxcywh` or `xywh`. Corners are recognised.", Trait.INHERITED
    )
    box_layout: BoxLayout | None = setting(
        None, "For a head that gives boxes and scores in one tensor. Default: what its shape shows.", Trait.INHERITED
    )
    background: Background | None = setting(
        None,
        "For a detector of your own: whether the `first` or `last` score, or `none`, is no object.",
        Trait.INHERITED,
    )
    nms: Share | None = setting(
        None, "The IoU of non-maximum suppression; 1 is off. Default: the detector's own, or 0.5.", Trait.INHERITED
    )
    agnostic_nms: bool | None = setting(
        None, "Whether suppression works across classes, so that an object has one box. Default: no.", Trait.INHERITED
    )
    reduce_labels: bool | None = setting(
        None, "Whether masks count their classes from 1, with 0 for void. Default: what the masks show."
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

    transform_ops: Annotated[tuple[Operator, ...], AfterValidator(check_order)] = setting(
        (), "PaddleClas's form of preprocessing, in place of the model's own.", Trait.PIXELS
    )
    input_size: Size | None = setting(None, "Height and width that the network takes.", Trait.PIXELS)
    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = setting(
        None, "Before the centre crop: the shorter side, or an exact height and width.", Trait.PIXELS, Trait.RESIZE
    )
    resize_to: Size | None = setting(
        None,
        "Stretch to this height and width. It is also the input size, unless `input_size` crops it.",
        Trait.PIXELS,
        Trait.RESIZE,
    )
    letterbox: bool | None = setting(None, "Fit inside the input size, and pad the rest.", Trait.PIXELS, Trait.RESIZE)
    pad_at: PadAt | None = setting(
        None, "Where a letterbox puts the image: in the `centre`, or in the top left `corner`.", Trait.PIXELS
    )
    pad_colour: tuple[Level, Level, Level] | None = setting(
        None, "Red, green and blue of the padding, from 0 to 255. Black with `letterbox`.", Trait.PIXELS
    )
    interpolation: Interpolation | None = setting(None, "The resize filter.", Trait.PIXELS)
    antialias: bool | None = setting(None, "Whether the filter widens when it shrinks, as Pillow's does.", Trait.PIXELS)
    size_rounding: SizeRounding | None = setting(
        None, "How a resize that keeps the aspect ratio rounds the new size.", Trait.PIXELS
    )
    channel_order: Literal["rgb", "bgr"] | None = setting(
        None, "As in training; also the order of `mean` and `std`.", Trait.PIXELS
    )
    alpha: Alpha | None = setting(
        None, "What shows behind transparent parts; `drop` ignores alpha. Default: the transform's, or `drop`."
    )
    mean: Means | None = setting(
        None, "For each channel, on a scale of 0 to 1. One value means a one-channel model.", Trait.PIXELS
    )
    std: Deviations | None = setting(None, "For each channel, on a scale of 0 to 1.", Trait.PIXELS)
    transform: str | None = setting(
        None,
        "`file.py:name` of your own evaluation transform, which the front ends are checked against. "
        "A torchvision or albumentations pipeline also gives the settings.",
        CODE_PATH,
        SECRET,
    )
    tile: bool | None = setting(
        None, "Cut a large image into tiles of the input size, for boxes and masks.", Trait.INHERITED
    )
    tile_overlap: Overlap | None = setting(
        None, "The fraction of a tile's side that it shares with its neighbour. Default: 0.25.", Trait.INHERITED
    )
    layout: Layout = setting("uint8_nhwc", "What the graphs take. `float_nchw` is already normalised.", Trait.INHERITED)
    max_batch: PositiveInt = setting(
        32,
        "The largest batch of one engine call. Larger ones are split. "
        "128 images with `target: gpu`, and 8 for boxes and masks.",
    )
