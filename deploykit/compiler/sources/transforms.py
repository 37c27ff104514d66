"""The training transform that the front ends are checked against."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision.transforms import Compose, InterpolationMode, functional

from deploykit.common.config.sections import InputSettings
from deploykit.common.config.traits import Trait, fields_with
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Alpha, Preprocessing
from deploykit.compiler.sources import factories
from deploykit.compiler.sources.detectors import inner_normalised
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.compiler.sources.pipelines import on_photo
from deploykit.compiler.sources.source import Transform
from deploykit.errors import DeploykitError, UsageError, first_line


def own_transform(wanted: InputSettings, given: Transform | None) -> Transform | None:
    """Returns the user's own transform: the one that is `given`, or else the one that the recipe names."""
    if given is not None or not wanted.transform:
        return given
    try:
        named: Transform = factories.find(wanted.transform)
    except DeploykitError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot load the transform {wanted.transform}: {first_line(error)}.") from error
    return named


def reference_transform(
    wanted: InputSettings,
    model: LoadedModel,
    spec: InputSpec,
    preprocessing: Preprocessing,
    given: Transform | None,
    locates: bool = False,
) -> Transform | None:
    """Chooses the transform to check the front ends against.

    A transform that leaves the size open gets photos that are already resized: one that never resizes, or one that
    keeps the aspect ratio for a model that `locates` things.

    Returns:
        The first that applies: the user's own, which is `given`; that of the model's library, unless the
        recipe overrides its settings; torchvision's operations with these settings. None if torchvision lacks them.

    Raises:
        UsageError: The user's transform does not turn an image into a fitting tensor.
    """
    if given is not None:
        given = partial(on_photo, given, bgr=preprocessing.channel_order == "bgr")
        if model and model.inner_transform:
            given = Compose([given, partial(inner_normalised, model.inner_transform)])
        sizes = [(2 * spec.height, 3 * spec.width), (3 * spec.height, 2 * spec.width)]
        # This also refuses a bad transform before the work.
        results = [as_levels(given, Image.new("RGB", size[::-1]), preprocessing).shape[:2] for size in sizes]
        if results == sizes or (locates and results[0] != results[1]):
            given = Compose([partial(_resized_photo, spec, preprocessing), given])
        return given
    if model.transform and all(getattr(wanted, key) in (None, ()) for key in fields_with(Trait.PIXELS, InputSettings)):
        return model.transform
    if preprocessing.antialias or preprocessing.interpolation in ("nearest", "bilinear", "bicubic"):
        return partial(_from_settings, spec, preprocessing)
    return None


def alpha_of(transform: Transform, preprocessing: Preprocessing) -> Alpha:
    """Finds what a transform shows behind transparent parts. If it takes no such image, a loader dropped alpha."""
    size, colour = preprocessing.resize[::-1], (200, 100, 50)
    try:
        seen = as_levels(transform, Image.new("RGBA", size, (*colour, 0)), preprocessing, convert=False)
    except UsageError:
        return "drop"
    grounds: dict[Alpha, Any] = {"drop": colour, "white": "white", "black": "black"}

    def distance(alpha: Alpha) -> float:
        return float(np.abs(as_levels(transform, Image.new("RGB", size, grounds[alpha]), preprocessing) - seen).mean())

    return min(grounds, key=distance)


def as_levels(
    transform: Transform, image: Image.Image, preprocessing: Preprocessing, convert: bool = True
) -> NDArray[np.float32]:
    """Returns the pixels that a front end would have to give for the network to see what the transform gives.

    With `convert`, the image first becomes RGB or grey by Pillow's own rule, as in ImageFolder's loader.
    """
    channels = len(preprocessing.mean)
    try:
        if convert:
            image = image.convert("RGB" if channels == 3 else "L")
        values = np.asarray(transform(image), np.float32)
    except Exception as error:
        raise UsageError(f"The transform fails on a PIL image: {first_line(error)}.") from error
    if values.ndim != 3 or len(values) != channels or not np.isfinite(values).all():
        raise UsageError(f"The transform gives shape {values.shape}; it must give a finite tensor of {channels}xHxW.")
    levels = 255 * (np.moveaxis(values, 0, -1) * preprocessing.std + preprocessing.mean)
    if preprocessing.channel_order == "bgr":
        levels = levels[..., ::-1]
    return np.asarray(levels, np.float32)


def _from_settings(spec: InputSpec, steps: Preprocessing, image: Image.Image) -> torch.Tensor:
    """Resizes, crops and normalises an image as `steps` says, with torchvision's operations."""
    pixels = functional.to_tensor(_resized_photo(spec, steps, image))
    if steps.channel_order == "bgr":
        pixels = pixels.flip(0)
    normalised: torch.Tensor = functional.normalize(pixels, steps.mean, steps.std)
    return normalised


def _resized_photo(spec: InputSpec, steps: Preprocessing, image: Image.Image) -> Image.Image:
    if image.mode not in ("RGB", "L"):
        raise ValueError(f"it takes no {image.mode} image")
    window = steps.window(image.height, image.width, spec)
    mode = InterpolationMode(steps.interpolation)
    if steps.antialias or mode is InterpolationMode.NEAREST:
        pixels = functional.pil_to_tensor(functional.resize(image, window[:2], mode))
    else:  # Pillow always antialiases
        pixels = functional.resize(functional.pil_to_tensor(image), window[:2], mode, antialias=False)
    ground = torch.tensor(steps.border or (0,)).view(-1, 1, 1)  # torchvision fills what lies outside with zeros
    cropped = functional.crop(pixels - ground, window.top, window.left, spec.height, spec.width) + ground
    photo: Image.Image = functional.to_pil_image(cropped.to(torch.uint8))
    return photo
