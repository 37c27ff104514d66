"""Takes a torchvision or albumentations pipeline apart, and calls it on a photo in the way that it expects."""

from typing import Any

import numpy as np
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import functional

from deploykit.compiler.sources import albumentations_steps, torchvision_steps
from deploykit.compiler.sources.pipeline_geometry import Geometry, UnreadableError
from deploykit.compiler.sources.torchvision_steps import FOR_ANNOTATIONS, PRESETS, TO_DTYPE, TO_TENSOR

LIBRARIES = ("torch", "torchvision", "timm", "albumentations")


def library_of(step: object) -> str:
    """Returns the package that defines the step's class. A user's subclass may do anything, so bases do not count."""
    return type(step).__module__.partition(".")[0]


def is_albumentations(transform: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "albumentations" for kind in type(transform).__mro__)


def steps_of(transform: Any) -> list[Any]:
    """Returns the steps in order, with nested pipelines opened. Anything else is its own only step."""
    is_container = library_of(transform) in LIBRARIES and type(transform).__name__ in ("Compose", "Sequential")
    if not is_container or getattr(transform, "p", 1) < 1:
        return [transform]
    children = getattr(transform, "transforms", transform)
    return [step for child in children for step in steps_of(child)]


def name_of(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)


def read_geometry(transform: object) -> dict[str, Any]:
    """Returns the settings of a pipeline's resize, crop and padding, or raises `UnreadableError`."""
    geometry = Geometry(is_tensor=takes_tensors(transform) is not None)
    for step in steps_of(transform):
        if library_of(step) not in LIBRARIES:
            raise UnreadableError(f"{name_of(step)} is not a step of torchvision or albumentations")
        read_step = albumentations_steps.read_step if is_albumentations(step) else torchvision_steps.read_step
        try:
            read_step(step, geometry)
        except (AttributeError, TypeError, ValueError) as error:  # another version of the library
            raise UnreadableError(f"its step {name_of(step)} has arguments of an unknown form") from error
    return geometry.settings()


def takes_tensors(transform: object) -> str | None:
    """Returns `uint8` or `float` for a torchvision pipeline that starts from such a tensor, and not from a photo."""
    steps = steps_of(transform)
    if any(name_of(step) in (*TO_TENSOR, *PRESETS) for step in steps):
        return None
    for step in steps:
        name = name_of(step)
        if library_of(step) not in ("torch", "torchvision", "timm") or name == "Lambda":
            return None
        if name in TO_DTYPE:
            return "uint8"
        if name == "Normalize":  # a deviation in levels of 255 shows that white was not 1
            return "float" if np.max(np.asarray(step.std)) <= 2 else None
    return None


def first_input(transform: object, image: Image.Image, bgr: bool = False) -> Any:
    """Returns the image as the pipeline's first step takes it. With `bgr`, an array is as `cv2.imread` gives it."""
    dtype = takes_tensors(transform)
    if not dtype and not is_albumentations(transform):
        return image
    if image.mode not in ("RGB", "L"):  # training's loader converted it, in a way that the pipeline does not show
        raise ValueError(f"it takes no {image.mode} image")
    if dtype == "uint8":
        pixels = functional.pil_to_tensor(image)
        goes_by_type = any(isinstance(getattr(step, "dtype", None), dict) for step in steps_of(transform))
        return tv_tensors.Image(pixels) if goes_by_type else pixels
    if dtype == "float":
        return functional.to_tensor(image)
    array = np.atleast_3d(np.array(image))
    return np.ascontiguousarray(array[..., ::-1]) if bgr else array


def call(step: Any, value: Any) -> Any:
    """Calls a step, or a whole pipeline, on an image in the form that it takes."""
    if is_albumentations(step):
        return step(image=value, **_no_annotations(step))["image"]
    parts = steps_of(step)
    for_images = [part for part in parts if library_of(part) != "torchvision" or name_of(part) not in FOR_ANNOTATIONS]
    if len(for_images) < len(parts):
        for part in for_images:
            value = call(part, value)
        return value
    if library_of(step) == "torchvision" and name_of(step) == "VideoClassification":
        frame = functional.pil_to_tensor(value) if isinstance(value, Image.Image) else value
        return step(frame[None])[:, 0]
    return step(value)


def _no_annotations(pipeline: Any) -> dict[str, list[Any]]:
    """Returns the empty boxes, keypoints and labels that albumentations wants after `bbox_params` and the like."""
    names = []
    for name, processor in getattr(pipeline, "processors", {}).items():
        names += [name, *(processor.params.label_fields or ())]
    return {name: [] for name in names}


def on_photo(transform: Any, image: Image.Image, bgr: bool = False) -> Any:
    """Returns the pipeline's result for a PIL image, with the channels first."""
    result = call(transform, first_input(transform, image, bgr))
    if is_albumentations(transform) and isinstance(result, np.ndarray):  # it has no ToTensorV2
        return np.moveaxis(np.atleast_3d(result), -1, 0)
    return result
