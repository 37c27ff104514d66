"""Reads the preprocessing from the user's own pipeline, and says what it read."""

import copy
import logging
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from deploykit.common.config.sections import InputSettings
from deploykit.common.core.inputs import InputSpec
from deploykit.common.datasets.generated import dead_leaves
from deploykit.compiler.sources import pipelines
from deploykit.compiler.sources.colours import measure_colours
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.compiler.sources.pipeline_geometry import UnreadableError
from deploykit.errors import UsageError, first_line

log = logging.getLogger(__name__)

_WIDE_SIZE = (640, 80)  # so that any letterbox pads it
_PHOTO_SIZE = (640, 560)
_TRIES = 40
_NOTICEABLE = 0.03  # of the image's deviation, which is about the limit of the pixel check


def settings_of_pipeline(transform: object, wanted: InputSettings, model: LoadedModel) -> dict[str, Any]:
    """Returns fields of `Preprocessing` and `input_size`, or nothing if the transform cannot be read.

    A pipeline that ends in whole numbers leaves its normalisation to later code, so it gives no `mean` or `std`.

    Raises:
        UsageError: A step is random.
    """
    mode = "L" if _is_grey(transform, wanted, model) else "RGB"
    try:
        settings = pipelines.read_geometry(transform) | _colours(transform, mode, model)
    except UnreadableError as error:
        if step := _random_step(transform, mode):
            remedy = "give the transform that you evaluate with"
            raise UsageError(f"The transform's step {step} is random, as for training; {remedy}.") from None
        log.info("The transform cannot be read, so it only checks the settings: %s.", error)
        return {}
    if settings.get("border") and wanted.channel_order == "bgr" and pipelines.is_albumentations(transform):
        settings["border"] = settings["border"][::-1]
    log.info("Read from the transform: %s.", _described(settings))
    return settings


def _colours(transform: object, mode: str, model: LoadedModel) -> dict[str, Any]:
    # timm's pipeline holds these as float32. The model's own digits keep its calibration tables valid.
    stated = [model.settings.get(key, ()) for key in ("mean", "std")]
    stated += [getattr(step, key, ()) for step in pipelines.steps_of(transform) for key in ("mean", "std")]
    try:
        colours = measure_colours(partial(pipelines.on_photo, transform), _WIDE_SIZE, mode, stated)
    except Exception as error:
        raise UnreadableError(f"it fails on a photo ({first_line(error)})") from error
    if not all(0 <= level <= 255 for level in colours.get("border", ())):
        raise UnreadableError("it pads with a value that is no colour")
    return colours


def _random_step(pipeline: Any, mode: str) -> str | None:
    """Finds a random step by running it. A name cannot tell: a RandomCrop with nothing to spare is fixed."""
    if pipelines.library_of(pipeline) not in pipelines.LIBRARIES:  # a function of the user's has no steps to name
        return None
    photo = Image.fromarray(dead_leaves(InputSpec(height=64, width=64), seed=0)).resize(_PHOTO_SIZE).convert(mode)
    with suppress(Exception), torch.random.fork_rng(devices=[]):  # the pixel check reports a step that fails
        value = pipelines.first_input(pipeline, photo)
        for step in pipelines.steps_of(pipeline):
            if _varies(step, value):
                return pipelines.name_of(step)
            value = pipelines.call(step, value)
    return None


def _varies(step: Any, value: Any) -> bool:
    """Tells whether a step gives noticeably different results for one image. It gets copies, as it may change them."""
    results = (np.asarray(pipelines.call(step, copy.deepcopy(value))).astype(np.float32) for _ in range(_TRIES))
    first = next(results)
    limit = _NOTICEABLE * first.std()
    return any(other.shape != first.shape or np.abs(other - first).mean() > limit for other in results)


def _is_grey(transform: object, wanted: InputSettings, model: LoadedModel) -> bool:
    """Tells whether to give it grey images. A pipeline with one mean, or with none, works on grey and on colour."""
    if any(np.ravel(getattr(step, "mean", 0)).size == 3 for step in pipelines.steps_of(transform)):
        return False
    if mean := wanted.mean or model.settings.get("mean"):
        return len(mean) == 1
    taken = (layer.in_channels for layer in model.module.modules() if hasattr(layer, "in_channels"))
    return bool(next(taken, 3) == 1)


def _described(settings: dict[str, Any]) -> str:
    parts = _geometry(settings) if "resize" in settings else ["no resize"]
    if "mean" in settings:
        parts += [f"mean {_numbers(settings['mean'])}", f"std {_numbers(settings['std'])}"]
    else:
        parts.append("no mean or std, since it ends in 8-bit pixels (add its Normalize)")
    return ", ".join(parts)


def _geometry(settings: dict[str, Any]) -> list[str]:
    how = "to exactly"
    if settings["keep_ratio"]:
        how = "to fit inside" if settings["border"] else "to cover"
    interpolation = settings["interpolation"]
    if settings.get("antialias") is False:
        interpolation += " without antialiasing"
    parts = ["resize {} {}x{} ({})".format(how, *settings["resize"], interpolation)]
    if settings["border"]:
        where = " at the right and bottom" if settings["pad_at"] == "corner" else ""
        parts.append("pad to {}x{} with {}{}".format(*settings["input_size"], _numbers(settings["border"]), where))
    elif settings["keep_ratio"] or settings["input_size"] != settings["resize"]:
        parts.append("centre crop {}x{}".format(*settings["input_size"]))
    return parts


def _numbers(values: tuple[float, ...]) -> str:
    return " ".join(f"{value:.4g}" for value in values)
