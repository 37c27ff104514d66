"""Reads an input's header, and decides whether DALI would give the pixels that the CPU front end gives."""

import os
from dataclasses import dataclass

import numpy as np
from PIL import Image

from deploykit.core.limits import Limits
from deploykit.media.frontend import FrontEnd
from deploykit.media.image import open_image, orientation, read_photo
from deploykit.media.source import Encoded, Source, frames_folder, open_encoded

_CPU_CODECS = ("vp8", "vp9")
_GPU_CODECS = (*_CPU_CODECS, "h264", "hevc", "mpeg4", "av1")
_LARGEST_VIDEO_BYTES = 256 * 2**20  # DALI takes the whole file in memory, where the CPU front end seeks
_BT601 = (2, 5, 6)  # FFmpeg's numbers for: unspecified, BT.470BG, SMPTE 170M
_FULL_RANGE = 2
_LARGEST_IMAGE_PIXELS = 50e6  # DALI decodes a whole batch in full, all at once
_PNG_BIT_DEPTH_AT = 24


@dataclass(frozen=True)
class DecodeRequest:
    data: bytes
    height: int
    width: int
    frames: tuple[int, ...] | None = None
    place: float = 0.5
    """Of the crop."""


@dataclass(frozen=True)
class NotForDali:
    reason: str


def request_for(source: Source, frontend: FrontEnd) -> DecodeRequest | NotForDali:
    if isinstance(source, np.ndarray | Image.Image):
        return NotForDali("it is already decoded")
    if frames_folder(source, frontend.spec):
        return NotForDali("it is a folder of frames")
    with open_encoded(source) as file:
        data = read_photo(file, frontend.limits)
    if data is None:
        return _plan_video(source, frontend)
    if frontend.spec.frames:
        return NotForDali("it is a photo, and the model takes clips")
    return request_for_photo(data, frontend.limits)


def request_for_photo(data: bytes, limits: Limits) -> DecodeRequest | NotForDali:
    image = open_image(data, limits)
    if image.height * image.width > _LARGEST_IMAGE_PIXELS:
        return NotForDali("it is too large to decode in a batch")
    is_jpeg = image.format in ("JPEG", "MPO")
    if not is_jpeg and image.format not in ("PNG", "BMP"):
        return NotForDali(f"it is {image.format}")
    deep = image.format == "PNG" and data[_PNG_BIT_DEPTH_AT] != 8
    if image.mode not in ("RGB", "L") or image.has_transparency_data or deep:
        return NotForDali("it is not plain 8-bit colour or grey")
    if not is_jpeg:
        # Asking Pillow for a PNG's orientation would decode the image.
        turned = b"eXIf" in data or "xmp" in image.info
        return NotForDali("it may be rotated") if turned else DecodeRequest(data, image.height, image.width)
    if b"\xff\xd9" not in data[-64:]:  # a GPU decoder may fill a truncated JPEG with grey
        return NotForDali("it does not end as a JPEG should")
    if orientation(image) != 1 and "exif" not in image.info:
        return NotForDali("it may be rotated")
    height, width = image.size if orientation(image) in (5, 6, 7, 8) else image.size[::-1]
    return DecodeRequest(data, height, width)


def _plan_video(source: Encoded, frontend: FrontEnd) -> DecodeRequest | NotForDali:
    from deploykit.media.container import open_video, turn_of
    from deploykit.media.timeline import NotSeekableError, read_timeline
    from deploykit.media.truncation import check_complete

    with open_encoded(source) as file:
        check_complete(file)
        if file.seek(0, os.SEEK_END) > _LARGEST_VIDEO_BYTES:
            return NotForDali("it is too large to hold in memory")
    with open_video(source, frontend.limits) as video:
        container, stream = video.container, video.stream
        codec = stream.codec_context.codec.canonical_name
        if codec not in (_GPU_CODECS if frontend.device.kind == "cuda" else _CPU_CODECS):
            return NotForDali(f"DALI does not decode {codec} on {frontend.device}")
        try:
            timeline = read_timeline(video, frontend.limits)
        except NotSeekableError:
            return NotForDali("its frames cannot be counted without decoding")
        start = timeline.locate(0)
        if start.keyframe_pts != start.pts:
            return NotForDali("it has an edit list")
        container.seek(start.pts, stream=stream)
        first = next(video.frames(), None)
        if first is None or video.bad_packets:
            return NotForDali("it is damaged")
        if any(turn_of(first)) or (stream.sample_aspect_ratio or 1) != 1:
            return NotForDali("it is rotated, or its pixels are not square")
        if first.format.name != "yuv420p" or first.colorspace not in _BT601 or first.color_range == _FULL_RANGE:
            return NotForDali("DALI would misread its colours")
        if first.height % 2 or first.width % 2:
            return NotForDali("its height or width is odd")
    with open_encoded(source) as file:
        return DecodeRequest(
            file.read(), first.height, first.width, frontend.sampling.indices_for(frontend.spec, timeline.count)
        )
