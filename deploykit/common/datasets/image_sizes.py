"""Reads an image's size from its header, so that its labels can be checked before any slow step."""

import warnings
from pathlib import Path

from PIL import ExifTags, Image

from deploykit.common.core.geometry import ImageSize

_SWAPS_SIDES = (5, 6, 7, 8)


def upright_size_of(file: Path) -> ImageSize | None:
    """Returns the size as a viewer shows it, or None if Pillow cannot tell. A bad file is named where it is used."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(file, formats=("JPEG", "PNG", "BMP", "WEBP", "TIFF")) as image,
        ):
            has_exif = "exif" in image.info or "xmp" in image.info  # asking a PNG for what it lacks would decode it
            is_turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in _SWAPS_SIDES
            return image.size if is_turned else (image.height, image.width)
    except Exception:  # on a damaged file, a decoder may raise nearly anything
        return None
