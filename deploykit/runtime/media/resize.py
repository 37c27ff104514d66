"""Resize and crop with SIMD kernels, computing only the pixels that the crop keeps."""

import math
from dataclasses import dataclass

import numpy as np
from cykooz_resizer import Algorithm, CropBox, FilterType, ImageData, PixelType, ResizeOptions, Resizer
from numpy.typing import NDArray
from PIL import Image

from deploykit.common.core.geometry import Framing
from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.core.preprocessing import Preprocessing, Window

_WIDEST_KERNEL = 3  # Lanczos reaches this many output pixels to each side
LARGE_PIXELS = 900_000
_REDUCTION_MARGIN = 1.5
_MIN_MARGIN = 0.85  # a little under 1, so that a photo just short of twice the resize is halved too
_FILTERS = {
    "bilinear": FilterType.bilinear,
    "bicubic": FilterType.catmull_rom,  # Pillow's bicubic: a = -0.5
    "lanczos": FilterType.lanczos3,
    "box": FilterType.box,
}


@dataclass(frozen=True)
class Picture:
    """Upright RGB. Its own pixels need not be square, nor as many as a viewer shows."""

    rgb: Pixels
    height: int
    width: int
    """`height` and `width` are the size that a viewer shows. The geometry of resize and crop comes from them."""
    box: tuple[float, float, float, float] | None = None
    """The top, left, rows and columns of `rgb` that the picture covers, where a reduced decode rounded its size up."""

    @classmethod
    def of(cls, rgb: Pixels) -> "Picture":
        return cls(rgb, *rgb.shape[:2])

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def as_shown(self) -> Image.Image:
        """Returns the whole picture, at the size that a viewer shows."""
        image = Image.fromarray(self.rgb)
        return image if self.rgb.shape[:2] == self.size else image.resize((self.width, self.height))


def reduction(height: int, width: int, preprocessing: Preprocessing | None) -> float:
    """Returns the factor by which a decoder may shrink an image, and still leave the last step to the resize.

    The factor is the same whether the image is upright or not.
    """
    if not preprocessing or preprocessing.tiling:
        return 1
    if not preprocessing.antialias or preprocessing.interpolation == "nearest":
        return 1  # these pick single pixels, which a reduced image no longer has
    if preprocessing.reduced_decoding:
        return max(1, min(height, width) / (_MIN_MARGIN * max(preprocessing.resize)))
    if height * width < LARGE_PIXELS:
        return 1
    return max(1, min(height, width) / (_REDUCTION_MARGIN * max(preprocessing.resize)))


def fit(picture: Picture, preprocessing: Preprocessing, spec: InputSpec, place: float = 0.5) -> Pixels:
    """Resizes and crops a picture to the network's input size, with a border if the preprocessing has one.

    `place` moves the crop from the start (0) to the end (1) of the side that has more to spare. Where no resize is
    needed, the result may be a view of the picture's own pixels.
    """
    window = preprocessing.window(picture.height, picture.width, spec, place)
    if preprocessing.border is None:
        return _resized_crop(picture, window, preprocessing, spec)
    rows, columns = min(spec.height, window.height), min(spec.width, window.width)
    inner_window = window._replace(top=max(0, window.top), left=max(0, window.left))
    inner_spec = spec.model_copy(update={"height": rows, "width": columns})
    top, left = max(0, -window.top), max(0, -window.left)
    row = np.full(spec.frame_shape[1:], preprocessing.border, np.uint8)
    framed = np.full(spec.frame_shape, row)  # NumPy copies whole rows twenty times as fast as single pixels
    framed[top : top + rows, left : left + columns] = _resized_crop(picture, inner_window, preprocessing, inner_spec)
    return framed


def cut(picture: Picture, preprocessing: Preprocessing, spec: InputSpec) -> list[Pixels]:
    """Returns the pixels of each of a picture's framings. Tiles are views, so they take no memory of their own."""
    smoothly = preprocessing.model_copy(update={"interpolation": "bilinear", "antialias": True})
    rows = []
    for framing in Framing.all_of(picture.size, spec, preprocessing):
        if framing.tile is None:
            rows.append(fit(picture, preprocessing, spec))
            continue
        height, width, top, left = framing.tile
        if top == left == 0:  # the first tile at this size
            whole = spec.model_copy(update={"height": height, "width": width})
            level = _filled_up(_resized_crop(picture, framing.tile, smoothly, whole), preprocessing, spec)
        rows.append(level[top : top + spec.height, left : left + spec.width])
    return rows


def _filled_up(strip: Pixels, preprocessing: Preprocessing, spec: InputSpec) -> Pixels:
    """Pads an image that is narrower or lower than a tile, at its right or its bottom."""
    height, width, channels = strip.shape
    if height >= spec.height and width >= spec.width:
        return strip
    shape = (max(height, spec.height), max(width, spec.width), channels)
    padded = np.full(shape, preprocessing.border or preprocessing.mean_colour, np.uint8)
    padded[:height, :width] = strip
    return padded


def _resized_crop(picture: Picture, window: Window, preprocessing: Preprocessing, spec: InputSpec) -> Pixels:
    rgb = picture.rgb
    if spec.channels == 1:
        rgb = np.asarray(Image.fromarray(rgb).convert("L"))[..., None]
    height, width = rgb.shape[:2]
    box = picture.box or (0, 0, height, width)
    if box == (0, 0, window.height, window.width):
        return rgb[window.top : window.top + spec.height, window.left : window.left + spec.width]

    if preprocessing.interpolation == "nearest":
        picked_rows = _nearest(window.top, spec.height, window.height, height)
        picked_columns = _nearest(window.left, spec.width, window.width, width)
        return rgb[picked_rows[:, None], picked_columns]

    covered_top, covered_left, covered_rows, covered_columns = box
    top, box_height = _source_span(window.top, spec.height, window.height, covered_top, covered_rows)
    left, box_width = _source_span(window.left, spec.width, window.width, covered_left, covered_columns)
    reach = math.ceil(_WIDEST_KERNEL * max(1, height / window.height)) + 1
    first = max(0, int(top) - reach)
    last = min(height, math.ceil(top + box_height) + reach)
    pixel_type = PixelType.U8 if spec.channels == 1 else PixelType.U8x3
    rows = ImageData(width, last - first, pixel_type, rgb[first:last].tobytes())
    resizer = Resizer()
    if preprocessing.antialias:
        # Across first and then down, with 8 bits in between, as Pillow does. In one call the resizer goes down
        # first, which is faster, but the other rounding is enough to flip close calls.
        narrowed = ImageData(spec.width, last - first, pixel_type)
        resizer.resize(rows, narrowed, _options(CropBox(left, 0, box_width, last - first), preprocessing))
        rows, left, box_width = narrowed, 0, spec.width
    result = ImageData(spec.width, spec.height, pixel_type)
    resizer.resize(rows, result, _options(CropBox(left, top - first, box_width, box_height), preprocessing))
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(spec.frame_shape)


def _options(box: CropBox, preprocessing: Preprocessing) -> ResizeOptions:
    options = ResizeOptions(crop_box=box)
    # The wrapper has no constructor for the algorithm without antialiasing.
    algorithm = Algorithm.convolution if preprocessing.antialias else Algorithm.interpolation
    kernel = _FILTERS[preprocessing.interpolation]
    options.rust_options = options.rust_options.set_resize_alg(algorithm.value, kernel.value, 0)
    return options


def _nearest(offset: int, length: int, resized: int, original: int) -> NDArray[np.int64]:
    """Returns the source pixel that is nearest to each pixel of the crop, along one axis.

    Pillow adds its step up pixel by pixel, and that sum's rounding decides between two that are equally near.
    """
    step = original / resized
    skipped = max(0, offset - 2**16)  # bounds the length of the sum for a very long image
    places = np.cumsum([step * (skipped + 0.5)] + [step] * (offset - skipped + length - 1))
    return np.minimum(places[-length:].astype(np.int64), original - 1)


def _source_span(offset: int, length: int, resized: int, origin: float, original: float) -> tuple[float, float]:
    """Returns the start and size of the crop along one axis, in the source's coordinates."""
    start = offset * original / resized
    size = length * original / resized
    if origin + start != 0:
        size = min(size, original - start - 1e-9)  # rounding must not carry the crop past the edge
    return origin + start, size
