"""The largest inputs that are decoded. Past a limit, an input is refused from its header."""

import os
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Real

from deploykit.errors import UsageError


def variable_of(name: str) -> str:
    return f"DEPLOYKIT_MAX_{name.upper()}"


def _default(name: str, value: float) -> float:
    text = os.environ.get(variable_of(name))
    try:
        return float(text) if text else value
    except ValueError:
        raise UsageError(f"{variable_of(name)} is {text!r}; give a number, such as {value:g}.") from None


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each default can be set by a variable: `DEPLOYKIT_MAX_IMAGE_PIXELS` for `image_pixels`, and so on."""

    image_pixels: float = field(default_factory=partial(_default, "image_pixels", 260e6))
    image_bytes: float = field(default_factory=partial(_default, "image_bytes", 2e9))
    frame_pixels: float = field(default_factory=partial(_default, "frame_pixels", 70e6))
    video_seconds: float = field(default_factory=partial(_default, "video_seconds", 48 * 3600))
    video_frames: float = field(default_factory=partial(_default, "video_frames", 12e6))

    def __post_init__(self) -> None:
        for name in (entry.name for entry in fields(self)):
            if not isinstance(value := getattr(self, name), Real) or not float(value) > 0:
                raise UsageError(f"The limit {name} ({variable_of(name)}) must be above 0, not {value!r}.")
