"""The steps of `train.augment` with torchvision's operations, on torch's random generator.

They take uint8 CHW images, or TCHW clips whose frames all get the same change.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms import Compose, v2
from torchvision.transforms.v2 import functional

from deploykit.common.config import augmentation as steps
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing

Augmentation = Callable[[Tensor], Tensor]

# The principal axes of ImageNet's colours, as columns, and their sizes (Krizhevsky et al. 2012, section 4.1).
COLOUR_AXES = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203))
COLOUR_SPREADS = (0.2175, 0.0188, 0.0045)

COLOURING_STEPS = ("color_jitter", "lighting", "cutout")
"""These move no pixel, so they leave boxes and masks as they are."""

_CROP_ATTEMPTS = 10
_EFFICIENTNET_MARGIN = 32


def build_transform(chosen: Sequence[steps.Step], spec: InputSpec, preprocessing: Preprocessing) -> Augmentation:
    """Returns a function that applies the chosen steps in their order."""
    transform: Augmentation = Compose([_transform(step.arguments, spec, preprocessing) for step in chosen])
    return transform


def _transform(step: object, spec: InputSpec, preprocessing: Preprocessing) -> Any:
    size = [spec.height, spec.width]
    fill = preprocessing.mean_colour
    # On tensors torchvision has no Lanczos or box filter; these are their nearest relatives.
    name = {"lanczos": "bicubic", "box": "bilinear"}.get(preprocessing.interpolation, preprocessing.interpolation)
    resizing = {"interpolation": v2.InterpolationMode(name), "antialias": preprocessing.antialias}
    match step:
        case steps.EfficientNetCrop():
            return lambda image: functional.resized_crop(image, *_efficientnet_box(image, step, spec), size, **resizing)
        case steps.ResizedCrop():
            return v2.RandomResizedCrop(size, step.scale, step.ratio, **resizing)
        case steps.PadCrop():
            return partial(_pad_crop, padding=step.padding)
        case steps.Flip():
            axes = {"horizontal": [-1], "vertical": [-2], "both": [-2, -1]}[step.axes]
            return lambda image: image.flip(axes) if _uniform() < step.p else image
        case steps.ColorJitter():
            return v2.ColorJitter(step.brightness, step.contrast, step.saturation, step.hue)
        case steps.Lighting():
            return partial(_lighting, std=step.std)
        case steps.Cutout():
            return partial(_cutout, size=step.size, fill=fill)
        case steps.AutoAugment():
            return v2.AutoAugment(v2.AutoAugmentPolicy(step.policy), fill=fill)
        case steps.RandAugment():
            return v2.RandAugment(step.operations, step.magnitude, fill=fill)
    assert isinstance(step, steps.Policy)
    return partial(_policy, policy=step, fill=fill)


def _uniform(low: float = 0, high: float = 1) -> float:
    return low + (high - low) * float(torch.rand(()))


def _below(count: int) -> int:
    """Draws a whole number from 0 to `count - 1`."""
    return int(torch.randint(count, ()))


def _efficientnet_box(image: Tensor, step: steps.EfficientNetCrop, spec: InputSpec) -> tuple[int, int, int, int]:
    """Returns the top, left, height and width of a random crop.

    It draws the aspect and then the height evenly, as TensorFlow does. Failing that, it crops the centre with a margin.
    """
    height, width = image.shape[-2:]
    area = height * width
    for _ in range(_CROP_ATTEMPTS):
        aspect = _uniform(*step.ratio)
        tallest = min(math.sqrt(step.scale[1] * area / aspect), height, width / aspect)
        shortest = min(math.sqrt(step.scale[0] * area / aspect), tallest)
        rows = round(_uniform(shortest, tallest))
        columns = min(width, round(rows * aspect))
        if max(step.scale[0], step.min_covered) * area <= rows * columns < area:
            return _below(height - rows + 1), _below(width - columns + 1), rows, columns
    side = max(1, round(min(height, width) * spec.height / (spec.height + _EFFICIENTNET_MARGIN)))
    return (height - side) // 2, (width - side) // 2, side, side


def _pad_crop(image: Tensor, padding: int) -> Tensor:
    top = _below(2 * padding + 1) - padding
    left = _below(2 * padding + 1) - padding
    cropped: Tensor = functional.crop_image(image, top, left, *image.shape[-2:])  # pads with black
    return cropped


def _lighting(image: Tensor, std: float) -> Tensor:
    shift = 255 * torch.tensor(COLOUR_AXES) @ (std * torch.randn(3) * torch.tensor(COLOUR_SPREADS))
    if image.shape[-3] != 3:
        shift = shift.mean()
    return (image + shift.view(-1, 1, 1)).round().clamp(0, 255).to(torch.uint8)


def _cutout(image: Tensor, size: int, fill: list[int]) -> Tensor:
    """Fills a square whose centre is anywhere, so that it may hang over the edge (DeVries and Taylor 2017)."""
    height, width = image.shape[-2:]
    top = _below(height) - size // 2
    left = _below(width) - size // 2
    image = image.clone()
    image[..., max(0, top) : top + size, max(0, left) : left + size] = image.new_tensor(fill).view(-1, 1, 1)
    return image


def _policy(image: Tensor, policy: steps.Policy, fill: list[int]) -> Tensor:
    sub_policy = policy.sub_policies[_below(len(policy.sub_policies))]
    for operation, probability, magnitude in sub_policy:
        if _uniform() < probability:
            image = _operate(image, operation, magnitude, fill)
    return image


def _operate(image: Tensor, operation: str, magnitude: float, fill: list[int]) -> Tensor:
    """Applies one operation. As in Fast AutoAugment, a magnitude spans its range: 0.5 is a signed one's middle."""
    height, width = image.shape[-2:]
    sign = 1 if _uniform() < 0.5 else -1
    signed = sign * (2 * magnitude - 1)
    factor = 0.1 + 1.8 * magnitude
    shear = math.degrees(math.atan(0.3 * signed))
    moved = partial(functional.affine, image, angle=0.0, translate=[0, 0], scale=1.0, shear=[0.0, 0.0], fill=fill)
    operations: dict[str, Callable[[], Tensor]] = {
        "ShearX": lambda: moved(shear=[shear, 0.0], center=[0, 0]),
        "ShearY": lambda: moved(shear=[0.0, shear], center=[0, 0]),
        "TranslateX": lambda: moved(translate=[0.45 * signed * width, 0]),
        "TranslateY": lambda: moved(translate=[0, 0.45 * signed * height]),
        "TranslateXAbs": lambda: moved(translate=[10 * sign * magnitude, 0]),
        "TranslateYAbs": lambda: moved(translate=[0, 10 * sign * magnitude]),
        "Rotate": lambda: moved(angle=30 * signed),
        "AutoContrast": lambda: functional.autocontrast(image),
        "Invert": lambda: functional.invert(image),
        "Equalize": lambda: functional.equalize(image),
        "Solarize": lambda: functional.solarize(image, int(256 * magnitude)) if magnitude < 1 else image,
        "Posterize": lambda: functional.posterize(image, int(4 + 4 * magnitude)),
        "Posterize2": lambda: functional.posterize(image, int(4 * magnitude)),
        "Contrast": lambda: functional.adjust_contrast(image, factor),
        "Color": lambda: functional.adjust_saturation(image, factor),
        "Brightness": lambda: functional.adjust_brightness(image, factor),
        "Sharpness": lambda: functional.adjust_sharpness(image, factor),
        "Cutout": lambda: _cutout(image, round(0.2 * magnitude * width), fill),
        "CutoutAbs": lambda: _cutout(image, round(20 * magnitude), fill),
    }
    return operations[operation]()
