"""Fixes an input as it is now. A camera loop refills its array, or rewrites its file, as soon as it has yielded it."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from deploykit.errors import InputError
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.source import NamedBytes, Source, name_of, outcome_of

_LARGEST_FILE_BYTES = 2**24  # a larger file is read when its turn comes


def snapshot(source: Source | InputError, frontend: CpuFrontEnd) -> Source | InputError:
    """Returns a copy that has the input's name and gives its pixels, or the reason why it cannot be read."""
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


def content_of(source: Source) -> Source:
    """Reads a regular file that is not too large, under its name. Any other input is returned as it is."""
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):  # the front end names the cause
            name = name_of(source)
            status = Path(name).stat()
            if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_FILE_BYTES:
                return NamedBytes.of(Path(name).read_bytes(), name)
    return source
