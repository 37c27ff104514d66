"""Reads the steps of albumentations by their names and attributes, so that the library is never imported."""

from typing import Any

from deploykit.compiler.sources.pipeline_reading import Reading, UnreadableError

# By OpenCV's numbers: INTER_LINEAR, INTER_CUBIC and INTER_LINEAR_EXACT. None of them antialiases.
_FILTERS = {1: "bilinear", 2: "bicubic", 5: "bilinear"}
_BORDER_CONSTANT = 0


def read_step(step: Any, reading: Reading) -> None:
    """Adds one step to `reading`, or raises `UnreadableError`."""
    name = type(step).__name__
    if name == "NoOp" or step.p == 0:
        return
    if step.p < 1 and not getattr(step, "always_apply", False):
        raise UnreadableError(f"its step {name} is not always applied")
    if name == "Resize":
        reading.stretch((step.height, step.width), _filter(step), antialias=False)
    elif name in ("SmallestMaxSize", "LongestMaxSize"):
        reading.scale(_max_size(step), _filter(step), False, "nearest_by_scale", inside=name == "LongestMaxSize")
    elif name == "PadIfNeeded":
        if step.min_height is None or step.min_width is None:
            raise UnreadableError("it pads to a multiple, and not to a size")
        size = (step.min_height, step.min_width)
        if not reading.covers(size):
            reading.pad(size, _fill(step, step.position))
    elif name == "CenterCrop":
        size = (step.height, step.width)
        pads = getattr(step, "pad_if_needed", False) and not reading.covers(size)
        reading.crop(size, "floor", _fill(step, step.pad_position) if pads else None)
    elif name == "Normalize" and getattr(step, "normalization", "standard") == "standard":
        reading.normalise(step.mean, step.std, step.max_pixel_value)
    elif name == "Normalize":
        raise UnreadableError("it normalises each image by that image's own values")
    elif name == "ToFloat":
        if not reading.is_float:
            reading.to_float(step.max_value or 255)
    elif name != "ToTensorV2":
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


def _fill(step: Any, position: Any) -> Any:
    """Before version 2, the position is an enum and the fill is called `value`."""
    if step.border_mode != _BORDER_CONSTANT or getattr(position, "value", position) != "center":
        raise UnreadableError("the front ends pad only with one colour, and equally on both sides")
    fill = getattr(step, "fill", getattr(step, "value", None))
    return 0 if fill is None else fill
