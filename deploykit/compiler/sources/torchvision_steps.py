"""Reads the steps of torchvision's transforms, v1 and v2, and those that timm adds to them."""

from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode

from deploykit.compiler.sources.pipeline_reading import Reading, UnreadableError
from deploykit.compiler.sources.source import PILLOW_FILTERS

PRESETS = ("ImageClassification", "VideoClassification", "ObjectDetection", "SemanticSegmentation")
"""The classes behind a weights enum's `transforms()`."""
TO_TENSOR = ("ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage")
TO_DTYPE = ("ConvertImageDtype", "ToDtype")
FOR_ANNOTATIONS = ("SanitizeBoundingBoxes", "ClampBoundingBoxes", "ConvertBoundingBoxFormat", "SanitizeKeyPoints")
"""Steps that leave the image alone. Some of them fail without boxes."""
_CHANGE_NOTHING = ("Identity", "ToPureTensor", *FOR_ANNOTATIONS)


def read_step(step: Any, reading: Reading) -> None:
    """Adds one step to `reading`, or raises `UnreadableError`."""
    name = type(step).__name__
    if name in PRESETS:
        _read_preset(step, reading)
    elif name == "Resize":
        _read_resize(step.size, step.max_size, _filter(step, reading), _antialiases(step, reading), reading)
    elif name == "ResizeKeepRatio" and step.longest in (0, 1) and not step.random_scale_prob + step.random_aspect_prob:
        reading.scale(_pair(step.size), _filter(step, reading), True, "nearest", inside=step.longest == 1)
    elif name == "CenterCrop":
        reading.crop(_pair(step.size), "nearest", fill=0)
    elif name == "CenterCropOrPad" and step.padding_mode == "constant":
        reading.crop(_pair(step.size), "nearest", step.fill)
    elif name in TO_TENSOR:
        if name in ("ToTensor", "MaybeToTensor") and not reading.is_tensor:
            reading.to_float(255)
        reading.is_tensor = True
    elif name in TO_DTYPE:
        _read_dtype(step, reading)
    elif name == "Normalize":
        reading.normalise(step.mean, step.std)
    elif name == "Grayscale" and step.num_output_channels == 1:
        reading.channels = 1
    elif name == "RGB":
        reading.channels = 3
    elif name not in _CHANGE_NOTHING:
        raise UnreadableError(f"its step {name} is unknown")


def _read_preset(preset: Any, reading: Reading) -> None:
    name = type(preset).__name__
    if name.endswith("Classification"):
        antialias = name != "VideoClassification" and _antialiases(preset, reading)
        _read_resize(preset.resize_size, None, _filter(preset, reading), antialias, reading)
        reading.crop(_pair(preset.crop_size), "nearest", fill=0)
    elif name == "SemanticSegmentation" and preset.resize_size:  # it keeps the aspect ratio, which a graph cannot
        reading.stretch(_pair(preset.resize_size), _filter(preset, reading), _antialiases(preset, reading))
    if not reading.is_float:
        reading.to_float(255)
    reading.is_tensor = True
    if name != "ObjectDetection":  # a detector resizes and normalises for itself
        reading.normalise(preset.mean, preset.std)


def _read_resize(size: Any, max_size: int | None, interpolation: str, antialias: bool, reading: Reading) -> None:
    if size is None and max_size:
        reading.scale(_pair(max_size), interpolation, antialias, "floor", inside=True)
    elif max_size:
        raise UnreadableError("its Resize has both a size and a max_size")
    elif isinstance(size, int) or len(size) == 1:
        reading.scale(_pair(size), interpolation, antialias, "floor", inside=False)
    else:
        reading.stretch(_pair(size), interpolation, antialias)


def _read_dtype(step: Any, reading: Reading) -> None:
    dtype = step.dtype
    if isinstance(dtype, dict):  # it also converts masks or boxes
        dtype = next((dtype[kind] for kind in (tv_tensors.Image, torch.Tensor, "others") if kind in dtype), None)
    if dtype == torch.uint8 and not reading.is_float:
        return
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise UnreadableError(f"it converts to {dtype}")
    if reading.is_tensor and not reading.is_float:  # v2 lets a PIL image through as it is
        reading.to_float(255 if getattr(step, "scale", True) else 1)


def _filter(step: Any, reading: Reading) -> str:
    mode = step.interpolation
    name = str(mode.value if isinstance(mode, InterpolationMode) else mode)
    if isinstance(mode, int):
        name = PILLOW_FILTERS.get(mode, name)
    if name == "nearest-exact":
        return "nearest"
    if name == "nearest" and reading.is_tensor:
        raise UnreadableError("on a tensor, the front ends have NEAREST_EXACT but not NEAREST")
    if name not in PILLOW_FILTERS.values():
        raise UnreadableError(f"the front ends have no {name} filter")
    return name


def _antialiases(step: Any, reading: Reading) -> bool:
    """Pillow always does, whatever the step says."""
    return not reading.is_tensor or step.antialias is True


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    return int(size[0]), int(size[-1])
