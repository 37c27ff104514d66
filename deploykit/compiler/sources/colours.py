"""Measures what a transform does to colours, on flat images, however many steps of whichever library that takes."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deploykit.compiler.sources.source import Transform


def measure_colours(transform: Transform, size: tuple[int, int], mode: str, stated: Iterable[Any]) -> dict[str, Any]:
    """Returns `channel_order`, a `border` if an image of this size is padded, and `mean` and `std` if it gives floats.

    A measurement that is close to one of the `stated` numbers takes its digits, on which a calibration table depends.
    """
    black, white, red = (np.asarray(transform(Image.new(mode, size, colour))) for colour in ("black", "white", "red"))
    is_image = (black != white).any(axis=0)
    lowest, highest = (np.median(each[:, is_image].astype(np.float64), axis=1) for each in (black, white))
    # Through text, so that a float32 of 0.485 does not become 0.48500001.
    numbers = [float(str(value)) for values in (*stated, (0, 1)) for value in np.ravel(values)]
    numbers += [number * (1 / 255) for number in numbers]
    mean, std = _as_stated(-lowest / (highest - lowest), numbers), _as_stated(1 / (highest - lowest), numbers)
    settings: dict[str, Any] = {"channel_order": "rgb" if (red[0] > black[0]).any() else "bgr"}
    if not is_image.all():
        settings["border"] = tuple(round(level) for level in 255 * (black[:, ~is_image][:, 0] * std + mean))
    if np.issubdtype(black.dtype, np.floating):
        settings |= {"mean": mean, "std": std}
    return settings


def _as_stated(measured: NDArray[np.float64], stated: list[float]) -> tuple[float, ...]:
    def nearest(value: float) -> float:
        close = (number for number in stated if math.isclose(number, value, rel_tol=1e-5, abs_tol=1e-6))
        return next(close, round(value, 6))

    return tuple(map(nearest, measured.tolist()))
