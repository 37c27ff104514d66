"""Reads the preprocessing from the user's own pipeline, and says what it read."""

import logging
from typing import Any

import numpy as np

from deploykit.common.config.sections import InputSettings
from deploykit.compiler.sources import albumentations_steps, torchvision_steps
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.compiler.sources.pipeline_reading import Reading, UnreadableError
from deploykit.compiler.sources.pipelines import LIBRARIES, is_albumentations, library_of, steps_of, takes_tensors
from deploykit.compiler.sources.random_steps import random_step
from deploykit.errors import UsageError

log = logging.getLogger(__name__)


def settings_of_pipeline(transform: object, wanted: InputSettings, model: LoadedModel) -> dict[str, Any]:
    """Returns fields of `Preprocessing` and `input_size`, or nothing if the transform cannot be read.

    Raises:
        UsageError: A step is random.
    """
    channels = _channels(wanted, model)
    try:
        settings = _read(transform, channels)
    except UnreadableError as error:
        if step := random_step(transform, channels):
            raise UsageError(
                f"The transform's step {step} is random, as for training; give the transform that you evaluate with."
            ) from None
        log.info("The transform cannot be read, so it only checks the settings: %s.", error)
        return {}

    settings["channel_order"] = "rgb"
    if settings.get("border") and wanted.channel_order == "bgr" and is_albumentations(transform):
        settings["border"] = settings["border"][::-1]
    for key in ("mean", "std"):
        # timm's pipeline holds these as float32. The model's own digits keep its calibration tables valid.
        own = model.settings.get(key, ())
        if key in settings and len(own) == len(settings[key]) and np.allclose(own, settings[key], rtol=1e-6, atol=0):
            settings[key] = tuple(own)
    log.info("Read from the transform: %s.", _described(settings))
    return settings


def _read(transform: object, channels: int) -> dict[str, Any]:
    dtype = takes_tensors(transform)
    reading = Reading(channels, is_tensor=dtype is not None)
    if dtype == "float":
        reading.to_float(255)
    for step in steps_of(transform):
        name = getattr(step, "__name__", type(step).__name__)
        if library_of(step) not in LIBRARIES:
            raise UnreadableError(f"{name} is not a step of torchvision or albumentations")
        read_step = albumentations_steps.read_step if is_albumentations(step) else torchvision_steps.read_step
        try:
            read_step(step, reading)
        except (AttributeError, TypeError, ValueError) as error:  # another version of the library
            raise UnreadableError(f"its step {name} has arguments of an unknown form") from error
    return reading.settings()


def _channels(wanted: InputSettings, model: LoadedModel) -> int:
    """Returns 1 or 3. A pipeline with one mean, or with none, works on grey and on colour alike."""
    if mean := wanted.mean or model.settings.get("mean"):
        return 1 if len(mean) == 1 else 3
    taken = (layer.in_channels for layer in model.module.modules() if hasattr(layer, "in_channels"))
    return 1 if next(taken, 3) == 1 else 3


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
        parts.append("pad to {}x{} with {}".format(*settings["input_size"], _numbers(settings["border"])))
    elif settings["keep_ratio"] or settings["input_size"] != settings["resize"]:
        parts.append("centre crop {}x{}".format(*settings["input_size"]))
    return parts


def _numbers(values: tuple[float, ...]) -> str:
    return " ".join(f"{value:.4g}" for value in values)
