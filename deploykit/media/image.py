"""Decodes a still image into upright 8-bit RGB."""

import io
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from deploykit.core.filetypes import HEADER_BYTES, image_format
from deploykit.core.inputs import Pixels
from deploykit.core.limits import Limits
from deploykit.core.preprocessing import Alpha, Preprocessing
from deploykit.media.jpeg import STREAM_SAMPLE_BYTES, check_length, is_jpeg_stream, mended
from deploykit.media.levels import as_rgb
from deploykit.media.resize import Picture, reduction
from deploykit.media.source import MediaError, check_limit, name_of, warn_of_flaw

log = logging.getLogger(__name__)

# For each EXIF orientation: whether rows and columns swap, then whether each runs backwards.
_TURNS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}
_one_huge_image = threading.Lock()


def read_photo(file: BinaryIO, limits: Limits) -> bytes | None:
    """The whole file if it is a photo. None for anything else, which may be a video."""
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


def decode_image(
    data: bytes, limits: Limits, reduce_for: Preprocessing | None = None, alpha: Alpha = "white", source: object = None
) -> Picture:
    """A large JPEG is decoded at a half, a quarter or an eighth of its size, where `reduce_for` leaves room.

    `source` is the input that the data came from, for a notice to name.
    """
    image = open_image(data, limits)
    if image.format not in ("JPEG", "MPO"):
        pixels = from_pil(image, alpha)
        if alpha != "drop" and image.has_transparency_data and not np.ptp(pixels):
            log.warning("%s is blank on a %s ground; `export --alpha` sets another.", name_of(source), alpha)
        return Picture.of(pixels)
    width, height = image.size
    divisor = max(power for power in (1, 2, 4, 8) if power <= reduction(height, width, reduce_for))
    rgb = None
    if image.mode != "CMYK":
        with suppress(ValueError):  # simplejpeg refuses small flaws that viewers forgive
            rgb = simplejpeg.decode_jpeg(data, min_height=-(-height // divisor), min_width=-(-width // divisor))
    if rgb is None:
        data, flaw = mended(data, "CMYK" if image.mode == "CMYK" else "RGB")
        picture = Picture.of(from_pil(open_image(data, limits), alpha))
        if flaw:
            warn_of_flaw(source, flaw)
        return picture
    swap, rows_back, columns_back = _TURNS.get(orientation(image), (0, 0, 0))
    height, width = (width, height) if swap else (height, width)
    rgb = turned(rgb, swap, rows_back, columns_back)
    # The last row and column of a reduced image are partial, and a turn may bring them first.
    rows, columns = height / divisor, width / divisor
    return Picture(rgb, height, width, (-rows % 1 * rows_back, -columns % 1 * columns_back, rows, columns))


def open_image(data: bytes, limits: Limits) -> Image.Image:
    """Reads the header only, with the one plugin that the content names."""
    name = image_format(data[:HEADER_BYTES])
    assert name is not None
    if name == "HEIF":
        factory = import_module("pillow_heif").HeifImageFile
    else:
        import_module(f"PIL.{'WebP' if name == 'WEBP' else name.title()}ImagePlugin")
        factory = Image.OPEN[name][0]
    try:
        image: Image.Image = factory(io.BytesIO(data), "")
    except Image.DecompressionBombError:
        raise
    except Exception as error:
        raise MediaError(f"starts like {name}, but its header is damaged or truncated") from error
    check_limit(limits, "image_pixels", image.height * image.width)
    if name == "JPEG":
        check_length(data, image.height * image.width)
    return image


def orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a photo whose EXIF is damaged
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def turned(rgb: Pixels, swap: int, rows_back: int, columns_back: int) -> Pixels:
    return (rgb.swapaxes(0, 1) if swap else rgb)[:: -1 if rows_back else 1, :: -1 if columns_back else 1]


def from_pil(image: Image.Image, alpha: Alpha) -> Pixels:
    with _admitted(image):
        image.load()  # first, because a TIFF turns itself as it loads
    return turned(np.asarray(as_rgb(image, alpha)), *_TURNS.get(orientation(image), (0, 0, 0)))


@contextmanager
def _admitted(image: Image.Image) -> Iterator[None]:
    """Pillow's own limit is global, and lower than a phone's photos. It is lifted only while such a photo loads."""
    pixels = image.height * image.width
    if not _one_huge_image.locked() and pixels <= (Image.MAX_IMAGE_PIXELS or pixels):
        yield
        return
    with _one_huge_image:
        before = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = before and max(before, pixels)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def from_array(array: Pixels, alpha: Alpha) -> Pixels:
    shaped = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    if array.dtype != np.uint8 or not array.size or not (shaped.ndim == 2 or shaped.shape[2:] in ((3,), (4,))):
        raise MediaError(f"is {array.dtype} of shape {array.shape}; give uint8 pixels as HxW, HxWx3 (RGB) or HxWx4")
    return shaped if shaped.shape[2:] == (3,) else from_pil(Image.fromarray(shaped), alpha)
