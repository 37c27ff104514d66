"""Reads the preprocessing of a Hugging Face model from its image or video processor."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from deploykit.core.inputs import InputSpec
from deploykit.core.preprocessing import Preprocessing
from deploykit.media.resize import Picture, fit
from deploykit.models.source import PILLOW_FILTERS, Transform

log = logging.getLogger(__name__)

_WARP_FROM = 384  # ConvNeXt's processor, which ResNets share, stops cropping at this size
_PIXEL_LIMIT = 1.0  # of 255, on average


def read_processor(
    transformers: Any, load: Callable[..., Any], for_video: bool, whole_image: bool = False
) -> tuple[dict[str, Any], Transform | None]:
    """Returns the settings of a model's processor, and the processor as a transform.

    Without a processor whose steps can be reproduced there are neither, and the user is asked for the settings.
    A model that needs the `whole_image` gets it stretched to one size, since a graph has one shape.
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
            processor = _stretching(processor, partial(load, auto))
        transform = partial(_processed, processor, auto is transformers.AutoVideoProcessor)
        settings = _checked_settings(processor, transform)
        if not settings:
            return {}, None
        return settings, transform
    return {}, None


def _stretching(processor: Any, load_with: Callable[..., Any]) -> Any:
    own = processor.to_dict()
    size = {key: value for key, value in dict(own.get("size") or {}).items() if value}
    if own.get("do_center_crop"):
        size = dict(own["crop_size"])
    elif "height" in size and not own.get("do_pad") and not own.get("keep_aspect_ratio"):
        return processor
    side = size.get("shortest_edge")
    height, width = (size.get(name) or size.get(f"max_{name}") or side for name in ("height", "width"))
    if not height or not width:
        return processor
    log.info("A graph has one shape, so images are stretched to it: %dx%d, or what --input-size says.", height, width)
    switches = {key: False for key in ("do_center_crop", "do_pad", "keep_aspect_ratio") if own.get(key)}
    return load_with(size={"height": height, "width": width}, **switches)


def _processed(processor: Any, takes_videos: bool, image: Image.Image) -> Any:
    if takes_videos:
        return processor([[image]], return_tensors="pt")["pixel_values_videos"][0, 0]
    return processor(image, return_tensors="pt")["pixel_values"].flatten(0, -4)[0]


def _checked_settings(processor: Any, transform: Transform) -> dict[str, Any]:
    """Processors have many dialects, so what was read from one is tried against the processor itself."""
    noise = np.random.default_rng(0).integers(0, 256, (90, 130, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((523, 361), Image.Resampling.BICUBIC)
    theirs = np.asarray(transform(image))
    try:
        settings = _settings(processor)
        steps = Preprocessing(**settings)
        spec = InputSpec(height=theirs.shape[-2], width=theirs.shape[-1])
        ours = steps.normalise(fit(Picture.of(np.asarray(image)), steps, spec)[None])
        if np.abs(ours - theirs).mean() * 255 * np.mean(steps.std) < _PIXEL_LIMIT:
            return settings | {"input_size": (spec.height, spec.width)}
    except (KeyError, TypeError, ValueError):
        pass
    log.warning("The steps of %s cannot be reproduced, so its settings are not used.", type(processor).__name__)
    return {}


def _settings(processor: Any) -> dict[str, Any]:
    own = processor.to_dict()
    resize, keep_ratio = _resizing(own)
    # Our mean and deviation are on a scale of 0 to 1, whatever the processor rescales to.
    unit = 255 * (own["rescale_factor"] if own.get("do_rescale") else 1)
    if own.get("do_normalize"):
        mean, std = own["image_mean"], own["image_std"]
    else:
        mean, std = 0, 1
    if own.get("offset"):  # ViViT's processor subtracts 1 after it rescales
        mean = np.add(mean, 1)
    return {
        "resize": resize,
        "keep_ratio": keep_ratio,
        "interpolation": PILLOW_FILTERS[int(own["resample"])],
        "offset_rounding": "floor",
        "channel_order": "bgr" if own.get("do_flip_channel_order") else "rgb",
        "mean": (np.broadcast_to(mean, 3) / unit).tolist(),
        "std": (np.broadcast_to(std, 3) / unit).tolist(),
    }


def _resizing(own: dict[str, Any]) -> tuple[tuple[int, int], bool]:
    """Returns the size that a processor resizes to, and whether it keeps the aspect ratio."""
    size = {key: value for key, value in dict(own["size"]).items() if value}
    if "shortest_edge" not in size:
        return (size["height"], size["width"]), False
    side = size["shortest_edge"]
    crop_fraction = own.get("crop_pct")
    if not crop_fraction:
        return (side, side), True
    if side >= _WARP_FROM:
        return (side, side), False
    before_crop = int(side / crop_fraction)
    return (before_crop, before_crop), True
