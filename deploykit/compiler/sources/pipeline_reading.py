"""What the steps of a user's pipeline have done to an image so far, in terms that no library owns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class UnreadableError(Exception):
    """A pipeline does something that `Preprocessing` cannot describe. The message is a clause that says what."""


@dataclass
class Reading:
    """Follows a pipeline step by step. Each method raises `UnreadableError` for what the front ends cannot do."""

    channels: int
    is_tensor: bool = False
    is_float: bool = False
    white: float = 255
    """The value of a white pixel, until the image is normalised."""
    _geometry: dict[str, Any] = field(default_factory=dict)
    _normalisation: dict[str, tuple[float, ...]] = field(default_factory=dict)
    _fits_inside: bool = False

    def stretch(self, size: tuple[int, int], interpolation: str, antialias: bool) -> None:
        """Resizes to exactly this height and width."""
        self._resize(size, interpolation, antialias)
        self._geometry["keep_ratio"] = False

    def scale(self, size: tuple[int, int], interpolation: str, antialias: bool, rounding: str, inside: bool) -> None:
        """Resizes in proportion, so that the image covers `size` or fits `inside` it."""
        self._resize(size, interpolation, antialias)
        self._geometry |= {"keep_ratio": True, "size_rounding": rounding}
        self._fits_inside = inside

    def _resize(self, size: tuple[int, int], interpolation: str, antialias: bool) -> None:
        if self._geometry:
            raise UnreadableError("it resizes twice")
        self._geometry = {"resize": size, "interpolation": interpolation, "border": None}
        if interpolation != "nearest":
            self._geometry["antialias"] = antialias

    def covers(self, size: tuple[int, int]) -> bool:
        """Whether every image has at least this height and width by now."""
        if not self._geometry:
            raise UnreadableError("it crops or pads before any resize")
        if self._fits_inside and "input_size" not in self._geometry:
            return False
        height, width = self._geometry.get("input_size", self._geometry["resize"])
        return bool(height >= size[0] and width >= size[1])

    def crop(self, size: tuple[int, int], rounding: str, fill: ArrayLike | None = None) -> None:
        """Takes the centre. With a `fill`, a side that is too short is padded, and the odd pixel goes to its end."""
        if self._geometry.get("input_size") == size:
            return
        is_covered = self.covers(size)
        if "input_size" in self._geometry:
            raise UnreadableError("it crops or pads twice")
        if not is_covered:
            if fill is None or (self._geometry["keep_ratio"] and not self._fits_inside):
                raise UnreadableError("its crop is larger than its resize")
            self._geometry |= {"border": self._levels(fill), "border_rounding": "floor"}
        self._geometry["input_size"] = size
        if self._geometry["keep_ratio"] or self._geometry["resize"] != size:
            self._geometry["offset_rounding"] = rounding

    def pad(self, size: tuple[int, int], fill: ArrayLike) -> None:
        """Pads equally on both sides, up to this height and width."""
        if self.covers(size):
            return
        height, width = self._geometry["resize"]
        if height > size[0] or width > size[1]:
            raise UnreadableError("it pads to less than its resize")
        self.crop(size, "floor", fill)

    def to_float(self, divisor: float) -> None:
        self.is_float = True
        self.white /= divisor

    def normalise(self, mean: ArrayLike, std: ArrayLike, unit: float = 1) -> None:
        """Computes `(value - mean * unit) / (std * unit)`."""
        if self._normalisation:
            raise UnreadableError("it normalises twice")
        self.is_float = True
        for name, values in (("mean", mean), ("std", std)):
            # Through text, so that a float32 of 0.485 does not become 0.48500001.
            self._normalisation[name] = tuple(float(str(value)) * (unit / self.white) for value in np.ravel(values))

    def settings(self) -> dict[str, Any]:
        """Returns fields of `Preprocessing`, and `input_size`.

        A pipeline that ends in whole numbers leaves its normalisation to later code, so it gives no `mean` or `std`.
        One that does not resize gives nothing else.
        """
        settings = dict(self._geometry)
        if settings and "input_size" not in settings:
            if settings.get("keep_ratio", True):
                raise UnreadableError("its size follows the photo's; end it with a crop, or a resize to both sides")
            settings["input_size"] = settings["resize"]
        if self.is_float:
            settings["mean"], settings["std"] = self._mean_and_std()
        return settings

    def _mean_and_std(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        mean = self._normalisation.get("mean", (0.0,))
        std = self._normalisation.get("std", (1 / self.white,))
        channels = max(len(mean), len(std))
        if channels == 1:  # one value serves for any number of channels
            channels = self.channels
        return mean * (channels // len(mean)), std * (channels // len(std))

    def _levels(self, fill: ArrayLike) -> tuple[int, ...]:
        """Returns the colour, from 0 to 255, that has the value `fill` at this step."""
        mean, std = self._mean_and_std()
        levels = np.rint(255 * (np.ravel(fill) * np.array(std) + mean))
        if levels.min() < 0 or levels.max() > 255:
            raise UnreadableError(f"it pads with {fill!r}, which is not a colour")
        return tuple(int(level) for level in levels)
