"""The steps of `train.augment`, as plain data. Each loader implements them with its own library."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from deploykit.common.config.types import AboveZero, NamedStep, NonNegative, Share
from deploykit.common.core.schema import Spec

PolicyOperation = Literal[
    "ShearX", "ShearY", "TranslateX", "TranslateY", "TranslateXAbs", "TranslateYAbs", "Rotate", "AutoContrast",
    "Invert", "Equalize", "Solarize", "Posterize", "Posterize2", "Contrast", "Color", "Brightness", "Sharpness",
    "Cutout", "CutoutAbs",
]  # fmt: skip


class ResizedCrop(Spec):
    scale: tuple[AboveZero, AboveZero] = (0.08, 1.0)
    ratio: tuple[AboveZero, AboveZero] = (3 / 4, 4 / 3)


class EfficientNetCrop(ResizedCrop):
    min_covered: Share = 0.1


class PadCrop(Spec):
    padding: PositiveInt = 4


class Flip(Spec):
    p: Share = 0.5
    axes: Literal["horizontal", "vertical", "both"] = "horizontal"


class IouCrop(Spec):
    """SSD's crop, which keeps some box at a least IoU that is drawn for each image."""

    least_side: Annotated[Share, Field(gt=0)] = 0.3


class ZoomOut(Spec):
    """Places the image on a ground of the mean colour, whose sides are up to `most` times its own."""

    most: Annotated[float, Field(ge=1, le=8)] = 4
    p: Share = 0.5


class ColorJitter(Spec):
    brightness: Share = 0.4
    contrast: Share = 0.4
    saturation: Share = 0.4
    hue: Annotated[NonNegative, Field(le=0.5)] = 0


class Lighting(Spec):
    std: NonNegative = 0.1


class Cutout(Spec):
    size: PositiveInt = 16


class AutoAugment(Spec):
    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"


class RandAugment(Spec):
    operations: PositiveInt = 2
    magnitude: Annotated[NonNegativeInt, Field(le=30)] = 9


class Policy(Spec):
    sub_policies: Annotated[tuple[tuple[tuple[PolicyOperation, Share, Share], ...], ...], Field(min_length=1)]
    """Each image draws one of these. Its steps are an operation, a probability, and a magnitude from 0 to 1."""


class Step(NamedStep):
    random_resized_crop: ResizedCrop | None = None
    efficientnet_crop: EfficientNetCrop | None = None
    pad_crop: PadCrop | None = None
    flip: Flip | None = None
    iou_crop: IouCrop | None = None
    zoom_out: ZoomOut | None = None
    color_jitter: ColorJitter | None = None
    lighting: Lighting | None = None
    cutout: Cutout | None = None
    auto_augment: AutoAugment | None = None
    rand_augment: RandAugment | None = None
    policy: Policy | None = None

    @property
    def resizes(self) -> bool:
        return isinstance(self.arguments, ResizedCrop)


def check_steps(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    if any(step.resizes for step in steps[1:]):
        raise ValueError("a crop that resizes must be the first step")
    return steps
