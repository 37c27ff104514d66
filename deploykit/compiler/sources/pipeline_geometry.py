"""How the steps of a user's pipeline have resized, cropped and padded an image, in terms that no library owns."""

from dataclasses import dataclass, field
from typing import Any

from deploykit.common.core.preprocessing import PadAt


class UnreadableError(Exception):
    """A pipeline does something that `Preprocessing` cannot describe. The message is a clause that says what."""


@dataclass
class Geometry:
    """Follows a pipeline step by step. Each method raises `UnreadableError` for what the front ends cannot do."""

    is_tensor: bool = False
    _settings: dict[str, Any] = field(default_factory=dict)
    _fits_inside: bool = False

    def resize(
        self, size: tuple[int, int], interpolation: str, antialias: bool, rounding: str = "", inside: bool = False
    ) -> None:
        """Stretches to `size` or, with a `rounding`, resizes in proportion to cover it or to fit `inside` it."""
        if self._settings:
            raise UnreadableError("it resizes twice")
        self._settings = {"resize": size, "keep_ratio": bool(rounding), "interpolation": interpolation, "border": None}
        self._fits_inside = inside
        if rounding:
            self._settings["size_rounding"] = rounding
        if interpolation != "nearest":
            self._settings["antialias"] = antialias

    def covers(self, size: tuple[int, int]) -> bool:
        """Tells whether every image has at least this height and width by now."""
        if not self._settings:
            raise UnreadableError("it crops or pads before any resize")
        if self._fits_inside and "input_size" not in self._settings:
            return False
        height, width = self._settings.get("input_size", self._settings["resize"])
        return bool(height >= size[0] and width >= size[1])

    def crop(self, size: tuple[int, int], rounding: str, pads: bool = True, pad_at: PadAt = "centre") -> None:
        """Takes the centre. If it `pads` a side that is too short, the odd pixel goes to that side's end."""
        if self._settings.get("input_size") == size:
            return
        if "input_size" in self._settings:
            raise UnreadableError("it crops or pads twice")
        if not self.covers(size):
            if not pads or (self._settings["keep_ratio"] and not self._fits_inside):
                raise UnreadableError("its crop is larger than its resize")
            self._settings |= {"border": (0, 0, 0), "border_rounding": "floor", "pad_at": pad_at}
        self._settings["input_size"] = size
        if self._settings["keep_ratio"] or self._settings["resize"] != size:
            self._settings["offset_rounding"] = rounding

    def pad(self, size: tuple[int, int], pad_at: PadAt) -> None:
        """Pads up to this height and width."""
        height, width = self._settings["resize"]
        if height > size[0] or width > size[1]:
            raise UnreadableError("it pads to less than its resize")
        self.crop(size, "floor", pad_at=pad_at)

    def settings(self) -> dict[str, Any]:
        """Returns fields of `Preprocessing` and `input_size`, or nothing without a resize. Any border is black."""
        if not self._settings or "input_size" in self._settings:
            return self._settings
        if self._settings["keep_ratio"]:
            raise UnreadableError("its size follows the photo's; end it with a crop, or a resize to both sides")
        return self._settings | {"input_size": self._settings["resize"]}
