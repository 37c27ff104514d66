"""Turns a Pillow image of any mode into 8-bit RGB: deep grey, inks and transparency."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

from deploykit.core.preprocessing import Alpha
from deploykit.media.source import MediaError

_OVERSHOOT = 0.1  # resampling carries float pixels a little past their range


def as_rgb(image: Image.Image, alpha: Alpha) -> Image.Image:
    """Returns the image as 8-bit RGB, with `alpha` behind its transparent parts.

    Raises:
        MediaError: The image is deep grey, and its values do not tell which are black and white.
    """
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bits(image)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _inks_as_rgb(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    if alpha == "drop":
        return layer.convert("RGB")
    ground = Image.new("RGB", image.size, alpha)
    ground.paste(layer, mask=layer)
    return ground


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow's own conversion would clip at 255."""
    values = np.asarray(image)
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    least, most = float(finite.min()), float(finite.max())
    white = _white_level(image, most)
    if least < -_OVERSHOOT * white or most > (1 + _OVERSHOOT) * white:
        raise MediaError(
            f"holds values from {least:g} to {most:g}, so black and white are unknown; "
            "scale it to 0..255 as in training"
        )
    scaled = np.nan_to_num(values * np.float32(255 / white))
    grey = Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _white_level(image: Image.Image, most: float) -> int:
    """Returns the value that stands for white in an image whose largest value is `most`.

    Integers of up to 16 bits declare their range. Floats and 32-bit integers do not, so their values tell it.
    """
    if image.mode == "F":
        return 1 if most <= 1 + _OVERSHOOT else 255
    bits = _declared_bits(image)
    if bits == 32:
        bits = next(width for width in (8, 16, 32) if most < 2**width)
    return (1 << bits) - 1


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
