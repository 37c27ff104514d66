"""Reads the preprocessing of a Hugging Face model from its image or video processor.

Processors have many dialects, so their settings only suggest a resize. What counts is what they do to test images.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.compiler.sources.colours import measure_colours
from deploykit.compiler.sources.source import PILLOW_FILTERS, Transform
from deploykit.runtime.media.resize import Picture, fit
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_PIXEL_LIMIT = 1.0  # of 255, on average
_PHOTO_SIZES = ((523, 361), (347, 491))
_GRAIN = 12  # finer than a resize keeps, so that antialiasing shows
_USUAL_MARGIN = 256 / 224  # LeViT's processor resizes to this much more than its crop, and does not say so


@dataclass(frozen=True)
class ProcessorTransform:
    """A processor as a function from a photo to the normalised tensor."""

    processor: Any
    takes_videos: bool

    def __call__(self, image: Image.Image) -> Any:
        if self.takes_videos:
            return self.processor([[image]], return_tensors="pt")["pixel_values_videos"][0, 0]
        return self.processor(image, return_tensors="pt")["pixel_values"].flatten(0, -4)[0]


def read_processor(
    transformers: Any, load: Callable[..., Any], for_video: bool, whole_image: bool = False
) -> tuple[dict[str, Any], Transform | None]:
    """Returns the settings of a model's processor, and the processor as a transform.

    Without a processor whose steps can be reproduced there are neither, and the user is asked for the settings.
    A model that needs the `whole_image` gets it stretched to one size, unless the processor pads it to one.
    """
    loaders = [transformers.AutoImageProcessor]
    if for_video:
        loaders.append(transformers.AutoVideoProcessor)
    for auto in loaders:
        try:
            processor = load(auto)
        except (OSError, ValueError):
            continue
        if whole_image:
            processor = _of_one_size(processor, partial(load, auto))
        transform = ProcessorTransform(processor, takes_videos=auto is transformers.AutoVideoProcessor)
        if settings := _matching_settings(transform):
            return settings, transform
        log.warning("The steps of %s cannot be reproduced, so its settings are not used.", type(processor).__name__)
        break
    return {}, None


def _sizes(own: dict[str, Any], name: str) -> dict[str, int]:
    return {key: value for key, value in dict(own.get(name) or {}).items() if value}


def _padded_size(own: dict[str, Any]) -> dict[str, int]:
    return _sizes(own, "pad_size") if own.get("do_pad") else {}


def _of_one_size(processor: Any, load_with: Callable[..., Any]) -> Any:
    """Returns the processor, changed if need be so that it gives every image whole and at the same size."""
    own = processor.to_dict()
    size = _sizes(own, "size")
    if _padded_size(own):
        side = size.get("longest_edge")
        if side and side == size.get("shortest_edge"):  # another way to say the same
            return load_with(size={"max_height": side, "max_width": side})
        return processor
    if own.get("do_center_crop"):
        size = _sizes(own, "crop_size")
    elif "height" in size and not own.get("do_pad") and not own.get("keep_aspect_ratio"):
        return processor
    side = size.get("shortest_edge")
    height, width = (size.get(name) or size.get(f"max_{name}") or side for name in ("height", "width"))
    if not height or not width:
        return processor
    stretch = f"{height}x{width}, or what {flag('input_size')} says"
    log.info("A graph has one shape, so images are stretched to it: %s.", stretch)
    switches = {key: False for key in ("do_center_crop", "do_pad", "keep_aspect_ratio") if own.get(key)}
    return load_with(size={"height": height, "width": width}, **switches)


def _matching_settings(transform: ProcessorTransform) -> dict[str, Any]:
    """Returns the settings that come nearest to the processor's pixels, or nothing if none come near enough."""
    least_error, best = _PIXEL_LIMIT, {}
    with suppress(KeyError, TypeError, ValueError):  # a dialect that is unknown
        photos = [_test_photo(size) for size in _PHOTO_SIZES]
        theirs = np.stack([transform(photo) for photo in photos])
        spec = InputSpec(height=theirs.shape[2], width=theirs.shape[3])
        own = transform.processor.to_dict()
        stated = [own.get(name) or () for name in ("image_mean", "image_std")]
        colours = measure_colours(transform, _PHOTO_SIZES[0], "RGB", stated)
        for resizing, antialias in product(_resizes(own, colours["mean"]), (True, False)):
            settings = colours | {"border": None} | resizing | {"antialias": antialias}
            steps = Preprocessing(**settings)
            if not steps.border and (steps.resize[0] < spec.height or steps.resize[1] < spec.width):
                continue
            ours = steps.normalise(np.stack([fit(Picture.of(np.asarray(photo)), steps, spec) for photo in photos]))
            error = float(np.abs(ours - theirs).mean() * 255 * np.mean(steps.std))
            if error < least_error:
                least_error, best = error, settings | {"input_size": (spec.height, spec.width)}
    return best


def _test_photo(size: tuple[int, int]) -> Image.Image:
    random = np.random.default_rng(0)
    scene = Image.fromarray(random.integers(0, 256, (90, 130, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    grain = random.normal(0, _GRAIN, (scene.height, scene.width, 1))
    return Image.fromarray((np.asarray(scene) + grain).clip(0, 255).astype(np.uint8))


def _resizes(own: dict[str, Any], mean: tuple[float, ...]) -> Iterator[dict[str, Any]]:
    """Yields the resizes that a processor with these settings may mean, the likeliest first."""
    size = _sizes(own, "size")
    common: dict[str, Any] = {"interpolation": PILLOW_FILTERS[int(own["resample"])], "offset_rounding": "floor"}
    height, width = (size.get(name) or size.get("shortest_edge") for name in ("height", "width"))
    if _padded_size(own):  # with zeros, after it has normalised
        common |= {"border": tuple(round(255 * value) for value in mean), "pad_at": "corner"}
    if "max_height" in size:
        inside = (size["max_height"], size["max_width"])
        yield common | {"resize": inside, "keep_ratio": True, "size_rounding": "floor_by_scale"}
    if height and width:
        enlarged = (int(height / own["crop_pct"]), int(width / own["crop_pct"])) if own.get("crop_pct") else None
        with_margin = (int(_USUAL_MARGIN * height), int(_USUAL_MARGIN * width))
        for resize, keep_ratio in product(((height, width), enlarged or with_margin), (False, True)):
            yield common | {"resize": resize, "keep_ratio": keep_ratio}
