"""Finds a pipeline's random step by running it. A name cannot tell: a RandomCrop with nothing to spare is fixed."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image

from deploykit.common.core.inputs import InputSpec
from deploykit.common.datasets.generated import dead_leaves
from deploykit.compiler.sources.pipelines import LIBRARIES, call, first_input, library_of, steps_of

_TRIES = 40
_NOTICEABLE = 0.03  # of the image's deviation, which is about the limit of the pixel check
_PHOTO_SIZE = (640, 560)


def random_step(pipeline: Any, channels: int) -> str | None:
    """Returns the name of the first step that gives noticeably different results for one image."""
    if library_of(pipeline) not in LIBRARIES:  # a function of the user's has no steps to name
        return None
    scene = Image.fromarray(dead_leaves(InputSpec(height=64, width=64), seed=0))
    photo = scene.resize(_PHOTO_SIZE).convert("L" if channels == 1 else "RGB")
    with suppress(Exception), torch.random.fork_rng(devices=[]):  # the pixel check reports a step that fails
        value = first_input(pipeline, photo)
        for step in steps_of(pipeline):
            if _varies(step, value):
                return getattr(step, "__name__", type(step).__name__)
            value = call(step, value)
    return None


def _varies(step: Any, value: Any) -> bool:
    def result() -> Any:
        fresh = value.clone() if isinstance(value, torch.Tensor) else value.copy()  # a step may work in place
        return np.asarray(call(step, fresh)).astype(np.float32)

    first = result()
    limit = _NOTICEABLE * first.std()
    others = (result() for _ in range(_TRIES))
    return any(other.shape != first.shape or np.abs(other - first).mean() > limit for other in others)
