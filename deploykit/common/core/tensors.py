"""Reads the tensors of a user's PyTorch code as pixels. It imports no torch, which a serving host does not have."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.core.preprocessing import Preprocessing

Normalised: TypeAlias = NDArray[np.float32]
"""One image as the bare network takes it: floats, with the channels first."""

_CHANNEL_COUNTS = (1, 3, 4)
_LEVELS = 256
_MIN_TELLING_LEVELS = 16
_OVERSHOOT = 8  # levels by which a bicubic resize of floats may leave the range of pixels


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> NDArray[Any]:
    """Copies a tensor, on any device, or an array. Floats become float32."""
    if is_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    return np.array(value, dtype=np.float32 if value.dtype.kind == "f" else None)


def channels_last(pixels: Pixels) -> Pixels:
    """Turns CHW into HWC, and TCHW into THWC. Anything else is returned as it is."""
    if pixels.ndim >= 3 and pixels.shape[-3] in _CHANNEL_COUNTS and pixels.shape[-1] not in _CHANNEL_COUNTS:
        return np.ascontiguousarray(np.moveaxis(pixels, -3, -1))
    return pixels


def denormalised(image: Normalised, preprocessing: Preprocessing) -> Pixels:
    """Returns the RGB pixels that normalise to `image`. They are exact if it was made from 8-bit pixels."""
    levels = np.moveaxis(_levels(image, preprocessing), 0, -1)
    if preprocessing.channel_order == "bgr":
        levels = levels[..., ::-1]
    return np.ascontiguousarray(levels.round().clip(0, 255), dtype=np.uint8)


def uncropped(pixels: Pixels, spec: InputSpec, preprocessing: Preprocessing) -> Pixels:
    """Extends the edges of a finished crop, so that a front end resizes nothing and cuts the same crop out again."""
    window = preprocessing.window(*preprocessing.resize, spec)
    rows = (np.arange(window.height) - window.top).clip(0, spec.height - 1)
    columns = (np.arange(window.width) - window.left).clip(0, spec.width - 1)
    extended: Pixels = pixels[rows].take(columns, axis=1)
    return extended


def normalisation_of(images: Sequence[Normalised]) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Recovers the mean and deviation that images were normalised with, or returns None if they do not prove it.

    They do if each channel lies on 256 evenly spaced levels and reaches both ends, which are then 0 and 255.
    """
    means, deviations = [], []
    for channel in _by_channel(images):
        values = np.unique(channel).astype(np.float64)
        if not _LEVELS // 2 < len(values) <= _LEVELS:
            return None
        black, white = values[0], values[-1]
        if _fraction_whole(255 * (values - black) / (white - black)) < 1:
            return None
        deviations.append(round(float(1 / (white - black)), 5))
        means.append(round(float(-black / (white - black)), 5) + 0.0)  # adding zero turns -0.0 into 0.0
    return tuple(means), tuple(deviations)


def wrong_shape(image: Normalised, spec: InputSpec) -> str | None:
    """Says why floats cannot be a normalised image for this network, as a clause, or returns None if they can."""
    if spec.frames:
        return "holds floats, and a model that takes clips needs videos or uint8 frames"
    if image.shape != spec.normalised_shape:
        return (
            f"holds floats of shape {image.shape}, and a normalised image has shape {spec.normalised_shape}; "
            "an image that is still to be resized must be uint8"
        )
    if not np.isfinite(image).all():
        return "holds NaN or infinity"
    return None


def wrong_normalisation(images: Sequence[Normalised], preprocessing: Preprocessing) -> str | None:
    """Says what shows that images were normalised otherwise than the model's are, as a clause, or returns None."""
    channels = _by_channel(images)
    levels = _levels(channels[:, None], preprocessing)
    from_8_bits = all(_MIN_TELLING_LEVELS <= len(np.unique(channel)) <= _LEVELS for channel in channels)
    misses_the_levels = from_8_bits and _fraction_whole(levels) < 0.7  # random erasing moves some values off them
    if not misses_the_levels and _fraction_outside(levels) <= 0.05:
        return None
    clause = f"was not normalised with the model's mean {preprocessing.mean} and std {preprocessing.std}"
    if found := normalisation_of(images):
        clause += f", but with mean {found[0]} and std {found[1]}"
    return clause


def doubtful_normalisation(images: Sequence[Normalised], preprocessing: Preprocessing) -> str | None:
    """Says what suggests, without proving it, that images were normalised otherwise, as a clause, or returns None."""
    channels = _by_channel(images)
    levels = _levels(channels[:, None], preprocessing)
    if (outside := _fraction_outside(levels)) > 0.01:
        return f"has {outside:.0%} of its values outside the range of normalised pixels"
    if any(preprocessing.mean) and channels.min() >= 0 and channels.max() <= 1 and _fraction_whole(levels) < 1:
        return "has values from 0 to 1 only, as if it had not been normalised"
    return None


def _by_channel(images: Sequence[Normalised]) -> NDArray[np.float32]:
    return np.concatenate([image.reshape(len(image), -1) for image in images], axis=1)


def _levels(image: Normalised, preprocessing: Preprocessing) -> NDArray[np.float32]:
    mean = np.array(preprocessing.mean, np.float32)[:, None, None]
    std = np.array(preprocessing.std, np.float32)[:, None, None]
    levels: NDArray[np.float32] = (image * std + mean) * 255
    return levels


def _fraction_whole(levels: NDArray[Any]) -> float:
    return float(np.mean(np.abs(levels - levels.round()) < 0.1))


def _fraction_outside(levels: NDArray[Any]) -> float:
    return float(np.mean((levels < -_OVERSHOOT) | (levels > 255 + _OVERSHOOT)))
