"""Generates images, for when there is no data and for probes that must leak none of it."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from deploykit.common.core.inputs import InputSpec, Pixels


def dead_leaves(spec: InputSpec, seed: int) -> Pixels:
    """Draws overlapping ellipses with sizes from a power law, which have the edges and scales of photographs.

    A clip pans across them.
    """
    if not spec.frames:
        return _still(spec, seed)
    margin = max(spec.height, spec.width) // 4
    scene = _still(InputSpec(height=spec.height + margin, width=spec.width + margin, channels=spec.channels), seed)
    start, end = np.random.default_rng(seed).integers(0, margin + 1, (2, 2))
    path = np.linspace(start, end, spec.frames).round().astype(int)
    return np.stack([scene[top : top + spec.height, left : left + spec.width] for top, left in path])


def _still(spec: InputSpec, seed: int) -> Pixels:
    random = np.random.default_rng(seed)
    width, height = 2 * spec.width, 2 * spec.height  # drawn large and reduced, for soft edges
    side = max(width, height)
    count = int(random.integers(200, 3000))
    smallest, largest = side * random.uniform(0.005, 0.03), side * 0.5
    # A density proportional to 1 / r^3 looks the same at every scale.
    radii = (smallest**-2 - random.random(count) * (smallest**-2 - largest**-2)) ** -0.5
    radii[:12] = random.uniform(0.15, 0.5, 12) * side
    half_sizes = radii[:, None] * np.exp(random.normal(0, 0.4, (count, 2)))
    centres = random.random((count, 2)) * (width, height)
    # Photographs vary more in brightness than in hue, and each has its own cast.
    colours = (
        random.normal(120, 25) + random.normal(0, 15, 3)
        + random.normal(0, random.uniform(30, 80), (count, 1))
        + random.normal(0, random.uniform(5, 50), (count, 3))
    )  # fmt: skip
    fills = [tuple(colour) for colour in colours.clip(0, 255).astype(int).tolist()]

    image = Image.new("RGB", (width, height), fills[-1])
    draw = ImageDraw.Draw(image)
    for box, fill in zip(np.hstack([centres - half_sizes, centres + half_sizes]).tolist(), fills, strict=True):
        draw.ellipse(box, fill)
    image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.5))).reduce(2)
    pixels = np.asarray(image.convert("L" if spec.channels == 1 else "RGB")).reshape(spec.pixel_shape)
    grain = random.normal(0, random.uniform(0, 6), (spec.height, spec.width, 1))
    return np.asarray((pixels + grain).round().clip(0, 255), np.uint8)
