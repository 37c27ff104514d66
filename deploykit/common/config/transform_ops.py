"""Preprocessing as PaddleClas writes it: a `transform_ops` list."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from deploykit.common.config.types import AboveZero, NamedStep, Number, Size
from deploykit.common.core.preprocessing import Interpolation
from deploykit.common.core.schema import Spec

_Backend = Annotated[Literal["cv2", "pil"], BeforeValidator(lambda value: str(value).lower())]
# A list may hold one operator of each stage, in this order.
_STAGES = {"DecodeImage": 0, "ResizeImage": 1, "CropImage": 2, "RandCropImage": 2}


class Decode(Spec):
    to_rgb: bool = True
    to_np: bool = True
    channel_first: Literal[False] = False
    backend: _Backend = "cv2"


class _Resampling(Spec):
    interpolation: Interpolation = "bilinear"
    backend: _Backend = "cv2"

    @model_validator(mode="after")
    def _reproducible(self) -> Self:
        if self.backend == "cv2" and self.interpolation != "bilinear":
            raise ValueError("of OpenCV's filters only bilinear can be reproduced; the others need backend: pil")
        return self


class Resize(_Resampling):
    resize_short: PositiveInt | None = None
    size: Size | None = None

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if (self.resize_short is None) == (self.size is None):
            raise ValueError("it needs either resize_short or size")
        return self


class Crop(Spec):
    size: Size


class RandomCrop(_Resampling):
    size: Size
    scale: tuple[AboveZero, AboveZero] = (0.08, 1.0)
    ratio: tuple[AboveZero, AboveZero] = (3 / 4, 4 / 3)


class RandomFlip(Spec):
    flip_code: Literal[-1, 0, 1] = 1


class Normalize(Spec):
    """The defaults are the operator's own, in PaddleClas."""

    scale: AboveZero = 1 / 255
    mean: tuple[Number, Number, Number] = (0.485, 0.456, 0.406)
    std: tuple[AboveZero, AboveZero, AboveZero] = (0.229, 0.224, 0.225)
    order: Literal["", "hwc", "chw"] | None = ""
    channel_num: Literal[3] = 3
    output_fp16: bool = False


class ToChannelsFirst(Spec):
    pass


class Operator(NamedStep):
    """One entry of the list: an operator's name, with its arguments. Sizes are width, then height."""

    DecodeImage: Decode | None = None
    ResizeImage: Resize | None = None
    CropImage: Crop | None = None
    RandCropImage: RandomCrop | None = None
    RandFlipImage: RandomFlip | None = None
    NormalizeImage: Normalize | None = None
    ToCHWImage: ToChannelsFirst | None = Field(None, description="Implied: graphs arrange their own axes.")


def check_order(operators: tuple[Operator, ...]) -> tuple[Operator, ...]:
    names = [operator.name for operator in operators]
    stages = [_STAGES[name] for name in names if name in _STAGES]
    if len(set(names)) < len(names) or stages != sorted(set(stages)):
        raise ValueError("it may decode, resize and crop once each, in that order")
    return operators


def settings_of(operators: tuple[Operator, ...]) -> dict[str, Any]:
    """Returns the preprocessing settings for prediction. Random operators are for training, and give only a size."""
    settings: dict[str, Any] = {"size_rounding": "nearest", "offset_rounding": "floor"}
    for operator in operators:
        arguments = operator.arguments
        if isinstance(arguments, Decode):
            settings["channel_order"] = "rgb" if arguments.to_rgb else "bgr"
        if isinstance(arguments, Resize | RandomCrop) and "interpolation" not in settings:
            settings["interpolation"] = arguments.interpolation
            settings["antialias"] = arguments.backend == "pil"
        if isinstance(arguments, Resize) and arguments.size is None:
            settings["resize"] = (arguments.resize_short, arguments.resize_short)
        if isinstance(arguments, Resize) and arguments.size is not None:
            width, height = arguments.size
            settings |= {"resize": (height, width), "keep_ratio": False, "input_size": (height, width)}
        if isinstance(arguments, Crop | RandomCrop):
            width, height = arguments.size
            settings["input_size"] = (height, width)
        if isinstance(arguments, Normalize):
            white = 255 * arguments.scale  # our mean and std are on a scale on which white is 1
            settings["mean"] = [value / white for value in arguments.mean]
            settings["std"] = [value / white for value in arguments.std]
    return settings
