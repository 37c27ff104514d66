"""Draws boxes and masks on an image, and writes masks as PNG."""

import colorsys
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from deploykit.results import Prediction

Colour = tuple[int, int, int]

_GOLDEN_TURN = 0.618034  # steps around the hues that never come back to the same one
_MASK_OPACITY = 0.55
_LINES_OF_TEXT = 36  # that would fill the image's longer side


def colour_of(index: int) -> Colour:
    """The server's page has the same rule."""
    red, green, blue = colorsys.hls_to_rgb((0.58 + index * _GOLDEN_TURN) % 1, (0.6, 0.45, 0.75)[index % 3], 0.9)
    return round(255 * red), round(255 * green), round(255 * blue)


def _palette(size: int) -> NDArray[np.uint8]:
    return np.array([colour_of(index) for index in range(size)], np.uint8)


def mask_of_each_frame(mask: NDArray[Any]) -> list[NDArray[Any]]:
    """Splits the mask of a result into one for each frame of a video. A photo has just one."""
    return [mask] if mask.ndim == 2 else list(mask)


def mask_as_png(mask: NDArray[Any]) -> bytes:
    """Each pixel's value is its class. With up to 255 classes, the file has a palette, so a viewer shows colours."""
    image = Image.fromarray(mask)
    if mask.dtype == np.uint8:
        image.putpalette(_palette(255).tobytes() + bytes(3))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def drawn(
    image: Image.Image, predictions: Sequence[Prediction], mask: NDArray[Any] | None, longest_side: int | None = None
) -> Image.Image:
    """A copy of the upright source with its boxes, or with its mask and a legend. It may be shrunk first."""
    scale = min(1, (longest_side or max(image.size)) / max(image.size))
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    canvas = image.convert("RGB").resize(size)
    if mask is not None:
        classes = np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
        is_seen = classes != np.iinfo(mask.dtype).max
        colours = _palette(int(classes[is_seen].max(initial=0)) + 1)[classes * is_seen] * is_seen[..., None]
        canvas = Image.blend(canvas, Image.fromarray(colours), _MASK_OPACITY)

    pen, line_height = ImageDraw.Draw(canvas), max(13, max(size) // _LINES_OF_TEXT)
    font = ImageFont.load_default(0.8 * line_height)

    def caption(text: str, left: float, top: float, colour: Colour) -> None:
        text = " ".join(text.split())
        width = pen.textlength(text, font) + 6
        left, top = max(0, min(left, size[0] - width)), max(0, top)
        pen.rectangle((left, top, left + width, top + line_height), colour)
        pen.text((left + 3, top + line_height / 2), text, "black", font, anchor="lm")

    for rank, each in reversed(list(enumerate(predictions))):  # the best is drawn last, on top
        colour = colour_of(each.index)
        if each.box is None:
            caption(f"{each.label} {each.score:.0%}", 0, rank * line_height, colour)
        else:
            x0, y0, x1, y1 = (value * scale for value in each.box)
            pen.rectangle((x0, y0, x1, y1), outline=colour, width=max(2, line_height // 8))
            caption(f"{each.label} {each.score:.2f}", x0, y0 - line_height, colour)
    return canvas
