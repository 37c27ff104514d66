"""Reads the geometry of albumentations' steps by their names and attributes, so that the library is never imported."""

from typing import Any

from deploykit.common.core.preprocessing import PadAt
from deploykit.compiler.sources.pipeline_geometry import Geometry, UnreadableError

# By OpenCV's numbers: INTER_LINEAR, INTER_CUBIC and INTER_LINEAR_EXACT. None of them antialiases.
_FILTERS = {1: "bilinear", 2: "bicubic", 5: "bilinear"}
_BORDER_CONSTANT = 0
_POSITIONS: dict[str, PadAt] = {"center": "centre", "top_left": "corner"}


def read_step(step: Any, geometry: Geometry) -> None:
    """Adds one step to `geometry`, or raises `UnreadableError`."""
    name = type(step).__name__
    if name == "NoOp" or step.p == 0:
        return
    if step.p < 1 and not getattr(step, "always_apply", False):
        raise UnreadableError(f"its step {name} is not always applied")
    if name == "Resize":
        geometry.resize((step.height, step.width), _filter(step), antialias=False)
    elif name in ("SmallestMaxSize", "LongestMaxSize"):
        geometry.resize(_max_size(step), _filter(step), False, "nearest_by_scale", inside=name == "LongestMaxSize")
    elif name == "PadIfNeeded":
        if step.min_height is None or step.min_width is None:
            raise UnreadableError("it pads to a multiple, and not to a size")
        size = (step.min_height, step.min_width)
        if not geometry.covers(size):
            geometry.pad(size, _pad_at(step, step.position))
    elif name == "CenterCrop":
        size, pads = (step.height, step.width), getattr(step, "pad_if_needed", False)
        pad_at = _pad_at(step, step.pad_position) if pads and not geometry.covers(size) else "centre"
        geometry.crop(size, "floor", pads, pad_at)
    elif name == "Normalize" and getattr(step, "normalization", "standard") != "standard":
        raise UnreadableError("it normalises each image by that image's own values")
    elif name not in ("Normalize", "ToFloat", "ToTensorV2"):
        raise UnreadableError(f"its step {name} is unknown")


def _filter(step: Any) -> str:
    if step.interpolation not in _FILTERS or getattr(step, "area_for_downscale", None):
        raise UnreadableError("of OpenCV's filters, the front ends have only INTER_LINEAR and INTER_CUBIC")
    return _FILTERS[step.interpolation]


def _max_size(step: Any) -> tuple[int, int]:
    if step.max_size is None:
        height, width = step.max_size_hw
        if height is None or width is None:
            raise UnreadableError("its max_size_hw leaves a side open")
        return height, width
    sizes = [step.max_size] if isinstance(step.max_size, int) else step.max_size
    if len(set(sizes)) > 1:
        raise UnreadableError("it chooses among several sizes")
    return sizes[0], sizes[0]


def _pad_at(step: Any, position: Any) -> PadAt:
    """Returns where the image lies, and refuses padding that the front ends lack."""
    name = getattr(position, "value", position)  # an enum before version 2
    if step.border_mode != _BORDER_CONSTANT or name not in _POSITIONS:
        raise UnreadableError("the front ends pad only with one colour, and with the image in the center or top_left")
    return _POSITIONS[name]
