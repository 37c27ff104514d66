"""Reads an input's header, and decides whether DALI would give the pixels that the CPU front end gives."""

import os
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from deploykit.common.core.limits import Limits
from deploykit.runtime.media.colour_standards import HDR_TRANSFERS, STANDARD_OF_TAG, ColourStandard
from deploykit.runtime.media.frontend import FrontEnd
from deploykit.runtime.media.image import content_of_photo, open_image, orientation
from deploykit.runtime.media.jpeg import SIDEWAYS_ORIENTATIONS, is_jpeg_stream, is_too_short, upright_size
from deploykit.runtime.media.resize import Picture
from deploykit.runtime.media.source import Encoded, Source, frames_folder, open_encoded

MAX_BYTES_HELD = 64 * 2**20
"""DALI takes whole files in memory. No thread holds more of them than this, however many or large its inputs are."""

_CPU_CODECS = ("vp8", "vp9")
_GPU_CODECS = (*_CPU_CODECS, "h264", "hevc", "mpeg4", "av1")
_FULL_RANGE = 2
_LARGEST_IMAGE_PIXELS = 50e6  # DALI decodes a whole batch in full, all at once
_LARGEST_ORDINARY_JPEG_BYTES = 2**24
_MAX_BYTES_FOR_A_PIXEL = 1.25  # few photos have more, and half a second of Motion JPEG does
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_PNG_BIT_DEPTH_AT = 24


class DecodeRequest(NamedTuple):
    data: bytes
    height: int
    width: int
    frames: tuple[int, ...] | None = None
    standard: ColourStandard | None = None
    """This and `frames` are None for a photo."""
    place: float = 0.5
    """Where the crop lies along the side that has more to spare, from 0 to 1."""


NotForDali: TypeAlias = str
"""The reason why an input is left to the CPU front end."""


def request_for_ordinary_jpeg(source: Source, limits: Limits) -> DecodeRequest | None:
    """Plans the commonest input quickly. It never raises: `request_for` takes all else, and names any fault."""
    data = source if isinstance(source, bytes) else _content_of_small_jpeg(source)
    size = upright_size(data)
    if size is None or len(data) > min(limits.image_bytes, _LARGEST_ORDINARY_JPEG_BYTES):
        return None
    height, width = size
    if height * width > min(limits.image_pixels, _LARGEST_IMAGE_PIXELS) or is_too_short(data, height * width):
        return None
    if not data.endswith(b"\xff\xd9"):
        return None
    # Searching a file for further pictures costs more than all else that we do to it, so only a large one is searched.
    if len(data) > _MAX_BYTES_FOR_A_PIXEL * height * width and is_jpeg_stream(data):
        return None
    return DecodeRequest(data, height, width)


def _content_of_small_jpeg(source: Source) -> bytes:
    """Reads a small file that is named as a JPEG. Returns no bytes for any other input."""
    if isinstance(source, str | os.PathLike) and os.fsdecode(source).lower().endswith(_JPEG_SUFFIXES):
        try:
            size = os.stat(source).st_size  # noqa: PTH116
            if 0 < size <= _LARGEST_ORDINARY_JPEG_BYTES:
                with open(source, "rb", buffering=0) as file:  # noqa: PTH123
                    return file.read(size)
        except (OSError, ValueError):
            pass
    return b""


def request_for(source: Source, frontend: FrontEnd) -> DecodeRequest | NotForDali:
    if isinstance(source, np.ndarray | Image.Image | Picture):
        return "it is already decoded"
    if frames_folder(source, frontend.spec):
        return "it is a folder of frames"
    data = content_of_photo(source, frontend.limits)
    if data is None and frontend.sampling.keyframes:
        return "only its keyframes are wanted"
    if data is None:
        return _request_for_video(source, frontend)
    if frontend.spec.frames:
        return "it is a photo, and the model takes clips"
    return request_for_photo(data, frontend.limits)


def request_for_photo(data: bytes, limits: Limits) -> DecodeRequest | NotForDali:
    image = open_image(data, limits)
    if image.height * image.width > _LARGEST_IMAGE_PIXELS or len(data) > MAX_BYTES_HELD:
        return "it is too large to decode in a batch"
    is_jpeg = image.format in ("JPEG", "MPO")
    if not is_jpeg and image.format not in ("PNG", "BMP"):
        return f"it is {image.format}"
    deep = image.format == "PNG" and data[_PNG_BIT_DEPTH_AT] != 8
    if image.mode not in ("RGB", "L") or image.has_transparency_data or deep:
        return "it is not plain 8-bit colour or grey"
    if not is_jpeg:
        # Asking Pillow for a PNG's orientation would decode the image.
        turned = b"eXIf" in data or "xmp" in image.info
        return "it may be rotated" if turned else DecodeRequest(data, image.height, image.width)
    if b"\xff\xd9" not in data[-64:]:  # a GPU decoder may fill a truncated JPEG with grey
        return "it does not end as a JPEG should"
    if orientation(image) != 1 and "exif" not in image.info:
        return "it may be rotated"
    if orientation(image) in SIDEWAYS_ORIENTATIONS:
        return DecodeRequest(data, height=image.width, width=image.height)
    return DecodeRequest(data, image.height, image.width)


def _request_for_video(source: Encoded, frontend: FrontEnd) -> DecodeRequest | NotForDali:
    from deploykit.runtime.media.container import open_video, turn_of
    from deploykit.runtime.media.timeline import NotSeekableError, read_timeline
    from deploykit.runtime.media.truncation import check_complete

    check_complete(source)
    with open_encoded(source) as file:
        if file.seek(0, os.SEEK_END) > MAX_BYTES_HELD:
            return "it is too large to hold in memory"
    with open_video(source, frontend.limits) as video:
        stream = video.stream
        codec = stream.codec_context.codec.canonical_name
        if codec not in (_GPU_CODECS if frontend.device.kind == "cuda" else _CPU_CODECS):
            return f"DALI does not decode {codec} on {frontend.device}"
        try:
            timeline = read_timeline(video)
        except NotSeekableError:
            return "its frames cannot be counted without decoding"
        start = timeline.locate(0)
        if start.keyframe_pts != start.pts:
            return "it has an edit list"
        video.container.seek(start.pts, stream=stream)
        first = next(video.frames(), None)
        if first is None or video.bad_packets:
            return "it is damaged"
        if any(turn_of(first)) or (stream.sample_aspect_ratio or 1) != 1:
            return "it is rotated, or its pixels are not square"
        is_plain_yuv = first.format.name == "yuv420p" and first.color_range != _FULL_RANGE
        if not is_plain_yuv or first.colorspace not in STANDARD_OF_TAG or first.color_trc in HDR_TRANSFERS:
            return "DALI would misread its colours"
        if first.height % 2 or first.width % 2:
            return "its height or width is odd"
    frames = frontend.choose(timeline.count)
    with open_encoded(source) as file:
        return DecodeRequest(file.read(), first.height, first.width, frames, STANDARD_OF_TAG[first.colorspace])
