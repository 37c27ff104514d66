"""The largest inputs that are decoded. Past a limit, an input is refused from its header."""

import os
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Real

from deploykit.errors import UsageError


def variable_of(name: str) -> str:
    """Returns the name of the environment variable that sets a limit."""
    return f"DEPLOYKIT_MAX_{name.upper()}"


def _default(name: str, value: float) -> float:
    text = os.environ.get(variable_of(name))
    try:
        return float(text) if text else value
    except ValueError:
        raise UsageError(f"{variable_of(name)} is {text!r}; give a number, such as {value:g}.") from None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The largest photos and videos that are decoded.

    Each default can be set by a variable: `DEPLOYKIT_MAX_IMAGE_PIXELS` for `image_pixels`, and so on.

    Args:
        image_pixels: The most pixels in a photo.
        image_bytes: The most bytes in a photo's file.
        frame_pixels: The most pixels in one frame of a video.
        video_seconds: The longest duration of a video.
        video_frames: The most frames in a video.

    Raises:
        UsageError: A limit is not a number above 0.
    """

    image_pixels: float = field(default_factory=partial(_default, "image_pixels", 260e6))
    image_bytes: float = field(default_factory=partial(_default, "image_bytes", 2e9))
    frame_pixels: float = field(default_factory=partial(_default, "frame_pixels", 70e6))
    video_seconds: float = field(default_factory=partial(_default, "video_seconds", 48 * 3600))
    video_frames: float = field(default_factory=partial(_default, "video_frames", 12e6))

    def __post_init__(self) -> None:
        for entry in fields(self):
            name = entry.name
            value = getattr(self, name)
            if not isinstance(value, Real) or not float(value) > 0:  # `<= 0` would let NaN through
                raise UsageError(f"The limit {name} ({variable_of(name)}) must be above 0, not {value!r}.")


def limits_for_uploads() -> Limits:
    """Returns the server's limits: a 50-megapixel photo, and an hour of 4K video. The same variables set them."""
    lower = {"image_pixels": 52e6, "frame_pixels": 9e6, "video_seconds": 3600, "video_frames": 220e3}
    return Limits(**{name: _default(name, value) for name, value in lower.items()})
