"""Decodes a still image into upright 8-bit RGB."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from deploykit.filetypes import HEADER_BYTES, image_format
from deploykit.limits import Limits
from deploykit.media.resize import Picture, reduction
from deploykit.media.source import MediaError, check_limit
from deploykit.spec import Pixels, Preprocessing

# For each EXIF orientation: whether rows and columns swap, then whether each runs backwards.
_TURNS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}
_one_huge_image = threading.Lock()


def read_image(file: BinaryIO, limits: Limits) -> bytes:
    check_limit(limits, "image_bytes", file.seek(0, os.SEEK_END))
    file.seek(0)
    return file.read()


def decode_image(data: bytes, limits: Limits, reduce_for: Preprocessing | None = None) -> Picture:
    """A large JPEG is decoded at a half, a quarter or an eighth of its size, where `reduce_for` leaves room."""
    image = open_image(data, limits)
    if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
        return Picture.of(from_pil(image))
    width, height = image.size
    divisor = max(power for power in (1, 2, 4, 8) if power <= reduction(height, width, reduce_for))
    try:
        rgb = simplejpeg.decode_jpeg(data, min_height=-(-height // divisor), min_width=-(-width // divisor))
    except ValueError:  # simplejpeg refuses small flaws that viewers forgive. Pillow decides, with the same pixels.
        return Picture.of(from_pil(image))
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
    return image


def orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a photo whose EXIF is damaged
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def turned(rgb: Pixels, swap: int, rows_back: int, columns_back: int) -> Pixels:
    return (rgb.swapaxes(0, 1) if swap else rgb)[:: -1 if rows_back else 1, :: -1 if columns_back else 1]


def from_pil(image: Image.Image) -> Pixels:
    """Transparent parts show white, as in a viewer."""
    with _admitted(image):
        image.load()  # first, because a TIFF turns itself as it loads
    turn = _TURNS.get(orientation(image), (0, 0, 0))
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bits(image)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _inks_as_rgb(image)
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return turned(np.asarray(image if image.mode == "RGB" else image.convert("RGB")), *turn)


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


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255."""
    (bits, *_) = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))
    values = np.asarray(image)
    if bits == 32 and image.mode == "I" and values.max() < 2**16:  # how Pillow itself saves 16-bit data
        bits = 16
    white = 1 if image.mode == "F" else 2**bits - 1
    grey = np.rint(np.nan_to_num(values * np.float32(255 / white)).clip(0, 255)).astype(np.uint8)
    grey[values == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(grey)


def _inks_as_rgb(image: Image.Image) -> Image.Image:
    """Amounts of ink have no colour without their profile."""
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError):  # viewers pass over a damaged profile too
        profile = io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image


def from_array(array: Pixels) -> Pixels:
    shaped = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    if array.dtype != np.uint8 or not array.size or not (shaped.ndim == 2 or shaped.shape[2:] in ((3,), (4,))):
        raise MediaError(f"is {array.dtype} of shape {array.shape}; give uint8 pixels as HxW, HxWx3 (RGB) or HxWx4")
    return shaped if shaped.shape[2:] == (3,) else from_pil(Image.fromarray(shaped))
