"""Opens a video's container, and turns its frames into pictures."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter

from deploykit.core.filetypes import HEADER_BYTES, VIDEO_FORMATS, video_format
from deploykit.core.inputs import Pixels
from deploykit.core.limits import Limits
from deploykit.core.preprocessing import Preprocessing
from deploykit.host.cancellation import stop_if_cancelled
from deploykit.host.cpu import cores
from deploykit.media.image import turned
from deploykit.media.resize import Picture, reduction
from deploykit.media.source import Encoded, MediaError, check_limit, open_encoded

_AUDIO_DEMUXERS = ("mp3", "wav", "flac", "aac", "aiff")  # allowed so that such a file can be named as audio
_OPTIONS = {
    "format_whitelist": ",".join([*(format.name for format in VIDEO_FORMATS), *_AUDIO_DEMUXERS]),
    "protocol_whitelist": "none",
}
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
_ALIGNMENT_ROOM = 2**20  # decoders count their padding against FFmpeg's own limit
_WIDEST_PIXEL = 16
_MOST_THREADS = 16
_REDUCING = Interpolation.AREA | Interpolation.FULL_CHR_H_INT


@dataclass
class Opened:
    """Everything is read through these methods, so that any read can be cancelled and survives a bad packet."""

    container: InputContainer
    stream: av.VideoStream
    bad_packets: set[int | None]
    """Where each packet that could not be decoded lies in the file."""

    def packets(self) -> Iterator["av.Packet[Any]"]:
        for packet in self.container.demux(self.stream):
            stop_if_cancelled()
            yield packet

    def decode(self, packet: "av.Packet[Any]") -> list[av.VideoFrame]:
        """Passes over a damaged packet, as a player does."""
        try:
            return self.stream.decode(packet)
        except av.InvalidDataError:
            self.bad_packets.add(packet.pos)
            return []

    def frames(self) -> Iterator[av.VideoFrame]:
        for packet in self.packets():
            yield from self.decode(packet)


@contextmanager
def open_video(source: Encoded, limits: Limits, bad_packets: set[int | None] | None = None) -> Iterator[Opened]:
    """FFmpeg gets an open file and never a name, which it might take for a URL or a pattern."""
    # This also holds while FFmpeg probes the file, and when the size changes in mid-stream.
    guard = {"max_pixels": str(int(min(limits.frame_pixels + _ALIGNMENT_ROOM, 2**31 - 1)))}
    with open_encoded(source) as file:
        # FFmpeg's own probe would take Motion JPEG for a photo.
        demuxer = "mjpeg" if video_format(file.read(HEADER_BYTES)) == "mjpeg" else None
        file.seek(0)
        try:
            container = av.open(file, "r", demuxer, options=guard, container_options=dict(_OPTIONS), **_LENIENT_TAGS)
        except av.FFmpegError as error:
            raise MediaError("is not a photo or video in a known format, or its header is damaged") from error
        with container:
            stream = _main_stream(container)
            check_limit(limits, "frame_pixels", stream.codec_context.height * stream.codec_context.width)
            check_limit(limits, "video_seconds", (container.duration or 0) / av.time_base)
            stream.codec_context.options = guard
            stream.codec_context.thread_count = min(cores(), _MOST_THREADS)
            yield Opened(container, stream, set() if bad_packets is None else bad_packets)


def _main_stream(container: InputContainer) -> av.VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise MediaError("holds audio only, no video" if container.streams.audio else "holds no video")
    if not (decodable := [stream for stream in streams if stream.codec_context]):
        raise MediaError("is a video in a codec that FFmpeg cannot decode")
    return max(decodable, key=lambda stream: bool(stream.disposition & Disposition.default))


class Converter:
    """Gives the frames of one stream as a player shows them, by the stream's own colour matrix and range."""

    def __init__(self, stream: av.VideoStream, reduce_for: Preprocessing | None) -> None:
        self._aspect = min(max(float(stream.sample_aspect_ratio or 1), 1 / _WIDEST_PIXEL), _WIDEST_PIXEL)
        self._reduce_for = reduce_for
        self._reformatter = VideoReformatter()
        self._turn: tuple[int, int, int] | None = None

    def __call__(self, frame: av.VideoFrame) -> Picture:
        self._turn = self._turn or turn_of(frame)
        if frame.interlaced_frame and frame.height % 4:
            frame = _as_progressive(frame)
        options: dict[str, Any] = {"format": "rgb24", "threads": 1}
        # Scaled while still YUV, so that fewer pixels have their colours converted.
        if (divisor := int(reduction(frame.height, frame.width, self._reduce_for))) > 1:
            options |= {"width": frame.width // divisor, "height": frame.height // divisor, "interpolation": _REDUCING}
        if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
            lock, mapper = _hdr_converter(frame.height, frame.width, divisor, frame.format.name, frame.color_trc)
            with lock:
                converted = mapper.reformat(
                    frame, dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709, **options
                )
        else:
            converted = self._reformatter.reformat(frame, **options)
        shown = (frame.height, max(1, round(frame.width * self._aspect)))
        rgb = turned(np.asarray(converted.to_ndarray(), np.uint8), *self._turn)
        return Picture(rgb, *(shown[::-1] if self._turn[0] else shown))


def _as_progressive(frame: av.VideoFrame) -> av.VideoFrame:
    """The same pixels. FFmpeg 9 converts each field apart, and refuses fields whose colour planes differ in height."""
    copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
    for source, target in zip(frame.planes, copy.planes, strict=True):
        rows, copied_rows = (_rows_of(plane) for plane in (source, target))
        row_bytes = min(rows.shape[1], copied_rows.shape[1])
        copied_rows[:, :row_bytes] = rows[:, :row_bytes]
    for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(copy, name, getattr(frame, name))
    return copy


def _rows_of(plane: Any) -> Pixels:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)


def turn_of(frame: av.VideoFrame) -> tuple[int, int, int]:
    """The display matrix, to the nearest quarter turn and with its mirror, as `turned` takes it."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (1, int(b < 0), int(c < 0)) if abs(b) > abs(a) else (0, int(d < 0), int(a < 0))


@lru_cache(maxsize=4)
def _hdr_converter(*kind_of_frame: object) -> tuple[threading.Lock, VideoReformatter]:
    """FFmpeg takes seconds to build its table for HDR, so videos of one kind share it."""
    return threading.Lock(), VideoReformatter()
