"""Small files on which DALI must give the CPU front end's pixels before it is trusted with the user's."""

import io
from fractions import Fraction

import numpy as np
from PIL import Image

from deploykit.runtime.media.colour_standards import STANDARD_OF_TAG, ColourStandard

_WIDTH, _HEIGHT = 320, 240
_VIDEO_FRAMES = 4


def trial_photo() -> bytes:
    file = io.BytesIO()
    _gradients().save(file, "JPEG", quality=95)
    return file.getvalue()


def trial_video(standard: ColourStandard) -> bytes:
    """Encodes VP9, which DALI decodes on a CPU and on a GPU. Its colours are strong, so that a wrong standard shows."""
    import av

    tag = next(tag for tag, named in STANDARD_OF_TAG.items() if named == standard)
    pixels = (np.asarray(_gradients()) * 0.75 + 32).astype(np.uint8)
    file = io.BytesIO()
    with av.open(file, "w", "webm") as container:
        stream = container.add_stream("libvpx-vp9", 25, {"deadline": "realtime"}, width=_WIDTH, height=_HEIGHT)
        stream.codec_context.colorspace = tag
        for number in range(_VIDEO_FRAMES):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = number, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def _gradients() -> Image.Image:
    ramp = Image.linear_gradient("L")
    return Image.merge("RGB", (Image.radial_gradient("L"), ramp, ramp.rotate(90))).resize((_WIDTH, _HEIGHT))
