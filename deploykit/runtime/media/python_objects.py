"""Turns what only Python callers give, tensors, open files and BGR arrays, into what the front ends read."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias, TypeGuard, Union, cast

import numpy as np
from PIL import Image

from deploykit.common.core import tensors
from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.errors import InputError
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.source import MediaError, NamedBytes, Source, content_of, name_of, outcome_of

if TYPE_CHECKING:
    from torch import Tensor

Input: TypeAlias = Union[Source, BinaryIO, "Tensor"]

_BGRA_AS_RGBA = [2, 1, 0, 3]


def is_open_file(value: object) -> bool:
    return hasattr(value, "read") and not isinstance(value, os.PathLike)


def is_stream(value: Any) -> TypeGuard[BinaryIO]:
    """Tells whether it is a binary file that cannot seek, such as a pipe."""
    return isinstance(value, io.BufferedIOBase | io.RawIOBase) and not value.closed and not value.seekable()


def opened_if_pipe(given: Input) -> Input:
    """Opens a path that names a pipe, which can be read only once. Any other input is returned as it is."""
    if isinstance(given, str | os.PathLike):
        with suppress(OSError, ValueError):  # the front end names the cause
            if Path(given).is_fifo():
                return Path(given).open("rb")
    return given


def as_source(given: Any, spec: InputSpec, preprocessing: Preprocessing, bgr: bool) -> Source | InputError:
    """Converts an input. `bgr` applies to uint8 arrays and tensors; files and PIL images know their own order."""
    if isinstance(given, str | bytes | os.PathLike):
        return given
    if isinstance(given, np.ndarray):
        return _from_bgr(given) if bgr else given
    if tensors.is_tensor(given):
        return outcome_of(given, lambda: _pixels_of(tensors.as_array(given), spec, preprocessing, bgr))
    if is_open_file(given):
        return outcome_of(given, lambda: _read_to_end(given))
    return cast(Source, given)  # the front end refuses what it does not know


def _from_bgr(pixels: Pixels) -> Pixels:
    channels = pixels.shape[-1] if pixels.ndim >= 3 else 1
    if channels not in (3, 4):
        return pixels
    return pixels.take(_BGRA_AS_RGBA[:channels], axis=-1)


def _pixels_of(array: Any, spec: InputSpec, preprocessing: Preprocessing, bgr: bool) -> Pixels:
    if array.ndim == 4 and len(array) == 1:  # as `unsqueeze(0)` leaves an image
        array = array[0]
    if array.dtype != np.float32:
        pixels = tensors.channels_last(array)
        return _from_bgr(pixels) if bgr else pixels
    if array.shape[1:] == spec.normalised_shape:
        raise MediaError(f"is a batch of {len(array)} images; give it to predict_many")
    if reason := tensors.wrong_shape(array, spec):
        raise MediaError(reason)
    reason = tensors.wrong_normalisation([array], preprocessing)
    reason = reason or tensors.doubtful_normalisation([array], preprocessing)
    if reason:
        raise MediaError(f"{reason}; normalise it as the model's images are, or give uint8 pixels")
    return tensors.uncropped(tensors.denormalised(array, preprocessing), spec, preprocessing)


def _read_to_end(file: Any) -> NamedBytes:
    """Reads from the file's position to its end, and leaves it open."""
    if not isinstance(file.read(0), bytes):
        raise MediaError('is open as text; open it with "rb"')
    content = file.read()
    if not content and hasattr(file, "tell") and file.seekable() and file.tell():
        raise MediaError("is open at its end; call seek(0) first")
    return NamedBytes.of(content, name_of(file))


def snapshot(source: Source | InputError, frontend: CpuFrontEnd) -> Source | InputError:
    """Returns a copy that has the input's name and gives its pixels, or the reason why it cannot be read.

    A camera loop refills its array, or rewrites its file, as soon as it has yielded it.
    """
    if isinstance(source, InputError):
        return source
    if isinstance(source, np.ndarray):
        return source.copy()
    if isinstance(source, bytearray | memoryview):
        return NamedBytes.of(bytes(source), name_of(source))
    if isinstance(source, Image.Image):
        # Decoded, because a plain copy would lose what its file says of its pixels.
        picture = outcome_of(source, lambda: frontend.still(source, None))
        if isinstance(picture, InputError):
            return picture
        assert picture is not None
        return Image.fromarray(picture.rgb)
    return content_of(source)
