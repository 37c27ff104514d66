"""Turns a Pillow image of any mode into 8-bit RGB: deep grey, inks and transparency."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

from deploykit.common.core.preprocessing import Alpha
from deploykit.runtime.media.source import MediaError

_OVERSHOOT = 0.1  # resampling carries float pixels a little past their range


def as_rgb(image: Image.Image, alpha: Alpha) -> Image.Image:
    """Returns the image as 8-bit RGB, with `alpha` behind its transparent parts."""
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bits(image)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _inks_as_rgb(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    if alpha == "drop":
        return layer.convert("RGB")
    ground = Image.new("RGB", image.size, alpha)
    ground.paste(layer, mask=layer)
    return ground


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow's own conversion would clip at 255."""
    values = np.asarray(image)
    if not np.isfinite(values).all():
        raise MediaError("holds NaN or infinity, which has no brightness; replace those values as in training")
    low, high = float(values.min()), float(values.max())
    white = _white_level(image, low, high)
    if white is None:
        raise MediaError(
            f"holds values from {low:g} to {high:g}, so black and white are unknown; scale it to 0..255 as in training"
        )
    scaled = values * np.float32(255 / white)
    grey = Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _white_level(image: Image.Image, low: float, high: float) -> int | None:
    """Returns the value that stands for white, or None if the values from `low` to `high` fit no known range.

    Integers of up to 16 bits declare their range. Floats and 32-bit integers do not, so their values tell it.
    """
    if image.mode == "F":
        white = 1 if high <= 1 + _OVERSHOOT else 255
    elif _declared_bits(image) == 32:
        if low < 0 or high > 65535:  # measurements, and not 8-bit or 16-bit pixels; they would come out nearly black
            return None
        white = 255 if high <= 255 else 65535
    else:
        white = (1 << _declared_bits(image)) - 1
    if low < -_OVERSHOOT * white or high > (1 + _OVERSHOOT) * white:
        return None
    return white


def _declared_bits(image: Image.Image) -> int:
    """Returns the bits per pixel of an integer image. Pillow's mode I has 32, even if the file had fewer."""
    tiff_tags = getattr(image, "tag_v2", {})
    if ExifTags.Base.BitsPerSample in tiff_tags:
        return int(tiff_tags[ExifTags.Base.BitsPerSample][0])
    if image.mode == "I" and image.format not in ("PNG", "PPM"):
        return 32
    return 16


def _inks_as_rgb(image: Image.Image) -> Image.Image:
    """Converts CMYK through its embedded profile, without which amounts of ink have no colour."""
    from PIL import ImageCms

    with suppress(ImageCms.PyCMSError):  # viewers pass over a damaged profile too
        profile = io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image
