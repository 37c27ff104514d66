"""What tasks draw their results with: a canvas, a colour for each class, and masks as PNG."""

import base64
import colorsys
import io
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Colour = tuple[int, int, int]

_GOLDEN_TURN = 0.618034  # steps around the hues that never come back to the same one
_OVERLAY_OPACITY = 0.55
_LINES_OF_TEXT = 36  # that would fill the image's longer side


def colour_of(index: int) -> Colour:
    """Returns the colour of a class. The server's page has the same rule."""
    red, green, blue = colorsys.hls_to_rgb((0.58 + index * _GOLDEN_TURN) % 1, (0.6, 0.45, 0.75)[index % 3], 0.9)
    return round(255 * red), round(255 * green), round(255 * blue)


def palette(size: int) -> NDArray[np.uint8]:
    return np.array([colour_of(index) for index in range(size)], np.uint8)


def mask_as_png(mask: NDArray[Any]) -> bytes:
    """Encodes a mask with each pixel's class as its value. Up to 255 classes get a palette, for viewers."""
    image = Image.fromarray(mask)
    if mask.dtype == np.uint8:
        image.putpalette(palette(255).tobytes() + bytes(3))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


@lru_cache(maxsize=8)
def _font(line_height: int) -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(0.8 * line_height)


class Canvas:
    """A copy of an upright RGB source to draw on, shrunk to fit `longest_side`.

    Attributes:
        image: What has been drawn so far.
        pen: Pillow's `ImageDraw`, for any other shape.
        scale: The pixels of the canvas for each pixel of the source.
    """

    def __init__(self, source: Image.Image, longest_side: int) -> None:
        from PIL import ImageDraw  # slow to import, and most runs draw nothing

        self.scale = min(1, longest_side / max(source.size))
        self.size = (max(1, round(source.width * self.scale)), max(1, round(source.height * self.scale)))
        self.line_height = max(13, max(self.size) // _LINES_OF_TEXT)
        self.image = source.resize(self.size)
        self._font = _font(self.line_height)
        self.pen = ImageDraw.Draw(self.image)

    def overlay(self, colours: NDArray[np.uint8]) -> None:
        """Lays RGB pixels of any size over the whole source, which shows through."""
        layer = Image.fromarray(colours).resize(self.size, Image.Resampling.NEAREST)
        self.image.paste(Image.blend(self.image, layer, _OVERLAY_OPACITY))

    def caption(self, text: str, left: float, top: float, colour: Colour) -> None:
        """Writes one line on a coloured ground, and moves it inside the canvas."""
        text = " ".join(text.split())
        width = self.pen.textlength(text, self._font) + 6
        left, top = max(0, min(left, self.size[0] - width)), max(0, top)
        self.pen.rectangle((left, top, left + width, top + self.line_height), colour)
        self.pen.text((left + 3, top + self.line_height / 2), text, "black", self._font, anchor="lm")

    def as_jpeg(self, quality: int) -> bytes:
        self.image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
        return buffer.getvalue()

    def in_base64(self) -> str:
        """Returns a JPEG to embed in a page."""
        return base64.b64encode(self.as_jpeg(quality=80)).decode()
