"""Reads the geometry of torchvision's transforms, v1 and v2, and of those that timm adds to them."""

from collections.abc import Sequence
from typing import Any

from torchvision.transforms import InterpolationMode

from deploykit.compiler.sources.pipeline_geometry import Geometry, UnreadableError
from deploykit.compiler.sources.source import PILLOW_FILTERS

PRESETS = ("ImageClassification", "VideoClassification", "ObjectDetection", "SemanticSegmentation")
"""The classes behind a weights enum's `transforms()`."""
TO_TENSOR = ("ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage")
TO_DTYPE = ("ConvertImageDtype", "ToDtype")
FOR_ANNOTATIONS = ("SanitizeBoundingBoxes", "ClampBoundingBoxes", "ConvertBoundingBoxFormat", "SanitizeKeyPoints")
"""Steps that leave the image alone. Some of them fail without boxes."""
_KEEP_THE_GEOMETRY = ("Normalize", "RGB", "Identity", "ToPureTensor", *TO_DTYPE, *FOR_ANNOTATIONS)


def read_step(step: Any, geometry: Geometry) -> None:
    """Adds one step to `geometry`, or raises `UnreadableError`."""
    name = type(step).__name__
    if name in PRESETS:
        _read_preset(step, geometry)
    elif name == "Resize":
        _read_resize(step.size, step.max_size, _filter(step, geometry), _antialiases(step, geometry), geometry)
    elif name == "ResizeKeepRatio" and step.longest in (0, 1) and not step.random_scale_prob + step.random_aspect_prob:
        geometry.resize(_pair(step.size), _filter(step, geometry), True, "nearest", inside=step.longest == 1)
    elif name == "CenterCrop" or (name == "CenterCropOrPad" and step.padding_mode == "constant"):
        geometry.crop(_pair(step.size), "nearest")
    elif name not in (*TO_TENSOR, *_KEEP_THE_GEOMETRY) and not (name == "Grayscale" and step.num_output_channels == 1):
        raise UnreadableError(f"its step {name} is unknown")
    geometry.is_tensor |= name in (*TO_TENSOR, *PRESETS)


def _read_preset(preset: Any, geometry: Geometry) -> None:
    name = type(preset).__name__
    if name.endswith("Classification"):
        antialias = name != "VideoClassification" and _antialiases(preset, geometry)
        _read_resize(preset.resize_size, None, _filter(preset, geometry), antialias, geometry)
        geometry.crop(_pair(preset.crop_size), "nearest")
    elif name == "SemanticSegmentation" and preset.resize_size:  # it keeps the aspect ratio, which a graph cannot
        geometry.resize(_pair(preset.resize_size), _filter(preset, geometry), _antialiases(preset, geometry))


def _read_resize(size: Any, max_size: int | None, interpolation: str, antialias: bool, geometry: Geometry) -> None:
    if size is not None and max_size:
        raise UnreadableError("its Resize has both a size and a max_size")
    is_exact = isinstance(size, Sequence) and len(size) == 2
    geometry.resize(_pair(size or max_size), interpolation, antialias, "" if is_exact else "floor", size is None)


def _filter(step: Any, geometry: Geometry) -> str:
    mode = step.interpolation
    name = str(mode.value if isinstance(mode, InterpolationMode) else PILLOW_FILTERS.get(mode, mode))
    if name == "nearest-exact":
        return "nearest"
    if name == "nearest" and geometry.is_tensor:
        raise UnreadableError("on a tensor, the front ends have NEAREST_EXACT but not NEAREST")
    if name not in PILLOW_FILTERS.values():
        raise UnreadableError(f"the front ends have no {name} filter")
    return name


def _antialiases(step: Any, geometry: Geometry) -> bool:
    """Tells whether a resize antialiases. Pillow's always does, whatever the step says."""
    return not geometry.is_tensor or step.antialias is True


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    return int(size[0]), int(size[-1])
