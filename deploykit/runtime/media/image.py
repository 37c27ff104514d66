"""Decodes a still image into upright 8-bit RGB."""

import io
import logging
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import BinaryIO, NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from deploykit.common.core.filetypes import HEADER_BYTES, image_format
from deploykit.common.core.inputs import Pixels
from deploykit.common.core.limits import Limits, variable_of
from deploykit.common.core.preprocessing import Alpha, Preprocessing
from deploykit.runtime.media.jpeg import (
    STREAM_SAMPLE_BYTES,
    JpegHeader,
    check_length,
    is_jpeg_stream,
    read_header,
    repair_jpeg,
)
from deploykit.runtime.media.levels import as_rgb
from deploykit.runtime.media.resize import Picture, reduction
from deploykit.runtime.media.source import Encoded, MediaError, check_limit, name_of, open_encoded, warn_of_flaw

log = logging.getLogger(__name__)


class Turn(NamedTuple):
    """What makes stored pixels upright: first rows and columns may swap, and then each may run backwards."""

    swap: bool = False
    rows_back: bool = False
    columns_back: bool = False


_EXIF_TURNS = {
    2: Turn(columns_back=True),
    3: Turn(rows_back=True, columns_back=True),
    4: Turn(rows_back=True),
    5: Turn(swap=True),
    6: Turn(swap=True, columns_back=True),
    7: Turn(swap=True, rows_back=True, columns_back=True),
    8: Turn(swap=True, rows_back=True),
}
# Each row and column costs far more than a pixel, so a photo that is one pixel wide could take gigabytes.
_ANY_SIDE = 2**16
_THINNEST_AT_THE_LIMIT = 256
_one_huge_image = threading.Lock()


def read_photo(file: BinaryIO, limits: Limits) -> bytes | None:
    """Returns the whole file if it is a photo, and None for anything else, which may be a video."""
    header = file.read(HEADER_BYTES)
    if not header:
        raise MediaError("is empty")
    if image_format(header) is None:
        return None
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    data = file.read(min(size, STREAM_SAMPLE_BYTES))
    if is_jpeg_stream(data):
        return None
    check_limit(limits, "image_bytes", size)
    return data + file.read()


def content_of_photo(source: object, limits: Limits) -> bytes | None:
    with open_encoded(source) as file:
        return read_photo(file, limits)


def pixels_in_photo(source: Encoded, limits: Limits) -> int:
    """Returns how many pixels decoding a file would hold. That is 0 for a video, and for a photo that is refused."""
    with suppress(Exception):  # decoding will name the cause
        if data := content_of_photo(source, limits):
            return math.prod(open_image(data, limits).size)
    return 0


def decode_image(
    data: bytes, limits: Limits, reduce_for: Preprocessing | None = None, alpha: Alpha = "white", source: object = None
) -> Picture:
    """Decodes what `read_photo` returned into upright 8-bit RGB. Notices call it by the name of `source`.

    Where the resize of `reduce_for` leaves room, a large JPEG is decoded at a half, a quarter or an eighth of its size.
    On a damaged photo, decoders raise errors of their own beside MediaError; see `blaming`.
    """
    header = read_header(data)
    if header:
        _check_size(header.height, header.width, limits)
        check_length(data, header.height * header.width)
        if picture := _decode_sound_jpeg(data, header, reduce_for):
            return picture
    image = open_image(data, limits)
    if image.format not in ("JPEG", "MPO"):
        pixels = from_pil(image, alpha)
        if alpha != "drop" and image.has_transparency_data and np.ptp(pixels) == 0:
            log.warning("%s is blank on a %s ground; `export --alpha` sets another.", name_of(source), alpha)
        return Picture.of(pixels)
    if header is None and image.mode != "CMYK":
        header = JpegHeader(image.height, image.width, orientation(image))
        if picture := _decode_sound_jpeg(data, header, reduce_for):
            return picture
    data, flaw = repair_jpeg(data, "CMYK" if image.mode == "CMYK" else "RGB")
    picture = Picture.of(from_pil(open_image(data, limits), alpha))
    if flaw:
        warn_of_flaw(source, flaw)
    return picture


def _decode_sound_jpeg(data: bytes, header: JpegHeader, reduce_for: Preprocessing | None) -> Picture | None:
    """Decodes a JPEG with simplejpeg. Returns None for one that has a flaw, which is left to Pillow."""
    height, width = header.height, header.width
    allowed = reduction(height, width, reduce_for)
    divisor = max(power for power in (1, 2, 4, 8) if power <= allowed)
    try:
        rgb = simplejpeg.decode_jpeg(data, min_height=math.ceil(height / divisor), min_width=math.ceil(width / divisor))
    except ValueError:  # simplejpeg refuses small flaws that viewers forgive
        return None

    turn = _EXIF_TURNS.get(header.orientation, Turn())
    if turn.swap:
        height, width = width, height
    # The last row and column of a reduced image are partial, and a turn may bring them first.
    rows, columns = height / divisor, width / divisor
    top = math.ceil(rows) - rows if turn.rows_back else 0.0
    left = math.ceil(columns) - columns if turn.columns_back else 0.0
    return Picture(turned(rgb, turn), height, width, (top, left, rows, columns))


def open_image(data: bytes, limits: Limits) -> Image.Image:
    """Opens a photo without decoding it, with only the Pillow plugin that its content names, and checks its size."""
    name = image_format(data[:HEADER_BYTES])
    assert name is not None
    if name == "HEIF":
        factory = import_module("pillow_heif").HeifImageFile
    else:
        plugin = "WebP" if name == "WEBP" else name.title()
        import_module(f"PIL.{plugin}ImagePlugin")
        factory = Image.OPEN[name][0]
    try:
        image: Image.Image = factory(io.BytesIO(data), "")
    except Image.DecompressionBombError:
        raise
    except Exception as error:
        raise MediaError(f"starts like {name}, but its header is damaged or truncated") from error
    _check_size(image.height, image.width, limits)
    if name == "JPEG":
        check_length(data, image.height * image.width)
    return image


def _check_size(height: int, width: int, limits: Limits) -> None:
    check_limit(limits, "image_pixels", height * width)
    longest_side = max(_ANY_SIDE, limits.image_pixels / _THINNEST_AT_THE_LIMIT)
    if max(height, width) > longest_side:
        raise MediaError(
            f"is {width:,} by {height:,} pixels, and a side may have up to {longest_side:,.0f}; "
            f"raise {variable_of('image_pixels')}"
        )


def orientation(image: Image.Image) -> int:
    """Returns the photo's EXIF orientation, where 1 means upright."""
    with suppress(Exception):  # viewers show a photo whose EXIF is damaged
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def turned(rgb: Pixels, turn: Turn) -> Pixels:
    """Returns an upright view of the pixels, without copying them."""
    if turn.swap:
        rgb = rgb.swapaxes(0, 1)
    if turn.rows_back:
        rgb = rgb[::-1]
    if turn.columns_back:
        rgb = rgb[:, ::-1]
    return rgb


def from_pil(image: Image.Image, alpha: Alpha) -> Pixels:
    """Returns the upright 8-bit RGB pixels of a Pillow image of any mode."""
    if image.width == 0 or image.height == 0:
        raise MediaError(f"has no pixels: its size is {image.width}x{image.height}")
    with _admitted(image):
        image.load()  # first, because a TIFF turns itself as it loads
    return turned(np.asarray(as_rgb(image, alpha)), _EXIF_TURNS.get(orientation(image), Turn()))


@contextmanager
def _admitted(image: Image.Image) -> Iterator[None]:
    """Lifts Pillow's own pixel limit only while a larger photo loads. It is global, and lower than a phone's photos."""
    pixels = image.height * image.width
    if not _one_huge_image.locked() and pixels <= (Image.MAX_IMAGE_PIXELS or pixels):
        yield
        return
    with _one_huge_image:
        before = Image.MAX_IMAGE_PIXELS
        if before:
            Image.MAX_IMAGE_PIXELS = max(before, pixels)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def from_array(array: Pixels, alpha: Alpha) -> Pixels:
    """Returns the RGB pixels of a uint8 array that is grey, RGB or RGBA. Raises MediaError for any other array."""
    channels = array.shape[2:]
    if array.dtype != np.uint8 or array.size == 0 or array.ndim < 2 or channels not in ((), (1,), (3,), (4,)):
        raise MediaError(f"is {array.dtype} of shape {array.shape}; give uint8 pixels as HxW, HxWx3 (RGB) or HxWx4")
    if channels == (3,):
        return array
    if channels == (1,):
        array = array[..., 0]
    return from_pil(Image.fromarray(array), alpha)
