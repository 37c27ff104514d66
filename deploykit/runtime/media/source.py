"""What can be given as an input, and how it is named when something is wrong with it."""

import io
import logging
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias, TypeVar

import numpy as np
from PIL import Image

from deploykit.common.core.filetypes import HEADER_BYTES, MEDIA_SUFFIXES, PHOTO_SUFFIXES, image_format
from deploykit.common.core.geometry import ImageSize
from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.core.limits import Limits, variable_of
from deploykit.common.host.cancellation import stop_if_cancelled
from deploykit.errors import InputError, first_line, without_frames
from deploykit.runtime.media.resize import Picture

log = logging.getLogger(__name__)

T = TypeVar("T")
Encoded: TypeAlias = str | os.PathLike[str] | bytes
Source: TypeAlias = Encoded | Image.Image | Pixels | Picture

_LARGEST_FILE_BYTES = 2**24  # a larger file is read when its turn comes
_URL = re.compile(r"(?:https?|rtsps?|rtmps?|rtp|srt|udp|tcp|ftp|s3|gs):/", re.IGNORECASE)  # a Path keeps one slash
_IS_A_URL = (
    "is a URL, and deploykit fetches no input; pipe a photo in with `curl -s URL | deploykit predict -`, or a stream "
    "with `ffmpeg -i URL -an -c:v copy -f mpegts - | deploykit predict - --window 1`"
)


class Read(NamedTuple):
    """What a front end made of one input."""

    rows: list[Pixels]
    """What it adds to a batch."""
    frames: tuple[int, ...] | None
    """The indices of a video's chosen frames. None for a photo."""
    sizes: Sequence[ImageSize]
    """The upright size of the photo, or of each of those frames."""


class NamedBytes(bytes):
    """The content of a file, which results and messages call by the file's name."""

    name: str

    @classmethod
    def of(cls, data: bytes, name: str) -> "NamedBytes":
        named = cls(data)
        named.name = name
        return named


class MediaError(Exception):
    """Why an input cannot be read. `blaming` adds the input's name."""


def check_limit(limits: Limits, name: str, amount: float) -> None:
    """Raises MediaError if `amount` is over the field of `limits` called `name`."""
    limit = getattr(limits, name)
    if amount > limit:
        unit = name.rpartition("_")[2]
        raise MediaError(f"has {amount:,.0f} {unit}, over the limit of {limit:,.0f}; raise {variable_of(name)}")


def may_be_video(source: object) -> bool:
    """Guesses quickly, for sharing work among threads. It reads a file only if its name says nothing."""
    if isinstance(source, bytes):
        return not source.startswith(b"\xff\xd8") and image_format(source[:HEADER_BYTES]) is None
    if not isinstance(source, str | os.PathLike):
        return False
    suffix = "." + os.fsdecode(source).rpartition(".")[2].lower()
    if suffix in MEDIA_SUFFIXES:
        return suffix not in PHOTO_SUFFIXES
    if not os.path.isfile(source):  # noqa: PTH113
        return True  # a folder of frames, or a pipe that must not be read twice
    try:
        with open_encoded(source) as file:
            return image_format(file.read(HEADER_BYTES)) is None
    except OSError:
        return False


def name_of(source: object) -> str:
    """Returns what results and messages call an input: its path, or a placeholder such as `<array>`."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, np.ndarray):
        return "<array>"
    if isinstance(source, Image.Image):
        return "<image>"
    name = getattr(source, "name", None)  # of an open file
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else f"<{type(source).__name__}>"


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Turns whatever a decoder raises into that input's error: on damaged files they raise nearly anything."""
    try:
        yield
    except InputError:
        raise
    except MediaError as error:
        raise InputError(name_of(source), str(error)) from error
    except MemoryError as error:
        raise InputError(name_of(source), "does not fit in memory") from error
    except Exception as error:
        if isinstance(error, FileNotFoundError) and _URL.match(name_of(source)):
            raise InputError(name_of(source), _IS_A_URL) from error
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(name_of(source), f"cannot be read: {reason}") from error


def outcome_of(source: object, read: Callable[[], T]) -> T | InputError:
    """Returns what `read` makes of an input, or else that input's error, which must not cost its batch an answer."""
    stop_if_cancelled()
    try:
        with blaming(source):
            return read()
    except InputError as error:
        return without_frames(error)


def open_encoded(source: object) -> BinaryIO:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        return open(source, "rb")  # noqa: PTH123
    raise MediaError("is not a path, bytes, an open file, a PIL image, an array or a tensor")


def content_of(source: Source) -> Source:
    """Reads a regular file that is not too large, under its name. Any other input is returned as it is."""
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError):  # the front end names the cause
            name = name_of(source)
            status = Path(name).stat()
            if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_FILE_BYTES:
                return NamedBytes.of(Path(name).read_bytes(), name)
    return source


def warn_of_flaw(source: object, flaw: str) -> None:
    log.warning("%s %s, and was read all the same.", name_of(source), flaw)


def frames_folder(source: object, spec: InputSpec) -> Path | None:
    """Returns the input as a path if it is a folder and the model takes clips. It then stands for a video."""
    if spec.frames and isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112
        return Path(source)
    return None
