"""Opens a video's container, in a file or on a pipe, and reads its packets and frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import islice
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from deploykit.common.core.filetypes import HEADER_BYTES, VIDEO_FORMATS, image_format, video_format
from deploykit.common.core.limits import Limits, variable_of
from deploykit.common.host.cancellation import stop_if_cancelled
from deploykit.common.host.cpu import cores
from deploykit.runtime.media.conversion import Decoded
from deploykit.runtime.media.image import Turn
from deploykit.runtime.media.source import Encoded, MediaError, check_limit, open_encoded, warn_of_flaw

_AUDIO_DEMUXERS = ("mp3", "wav", "flac", "aac", "aiff")  # allowed so that such a file can be named as audio
_OPTIONS = {
    "format_whitelist": ",".join([*(format.name for format in VIDEO_FORMATS), *_AUDIO_DEMUXERS]),
    "protocol_whitelist": "none",
}
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is told otherwise.
_PYAV_MAJOR = int(av.__version__.partition(".")[0])
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if _PYAV_MAJOR < 19 else {}
_ALIGNMENT_ROOM = 2**20  # decoders count their padding against FFmpeg's own limit
_MAX_THREADS = 16
_WIDEST_PIXEL = 16
# In these only the codec says what shape a pixel has, and it may say so late, or say something else later on.
_FORMATS_WITHOUT_ASPECT = ("mpegts", "mpeg", "h264", "hevc", "mpegvideo")
_STREAM_PROBE_MICROSECONDS = "500000"  # by default FFmpeg watches a stream for five seconds before its first frame
_MAX_PACKETS_BEFORE_A_FRAME = 3000  # far more than lie between two keyframes
_MAX_DAMAGE = 0.25  # the share of packets that may be bad in a video that still gets an answer
_NEEDS_SEEKING = "an MP4 or MOV usually needs seeking, so name its file, or pipe `ffmpeg -i FILE -f mpegts -`"


@dataclass
class OpenVideo:
    """An open video. All reads go through its methods, so that each can be cancelled and survives a bad packet."""

    container: InputContainer
    stream: av.VideoStream
    bad_packets: set[int | None]
    """Where each packet that could not be decoded lies in the file."""
    limits: Limits
    _aspects: dict[tuple[int, int], Fraction | None] = field(default_factory=dict, init=False)
    """The codec's pixel shape for each size of frame. PyAV has none on a frame, and frames lag behind the codec."""
    _turn: Turn | None = field(default=None, init=False)

    @property
    def rate(self) -> float:
        """The frames per second that FFmpeg guesses, or 25 if it has no guess."""
        return float(self.stream.guessed_rate or 25)

    def packets(self) -> Iterator["av.Packet[Any]"]:
        for packet in self.container.demux(self.stream):
            stop_if_cancelled()
            yield packet

    def decode(self, packet: "av.Packet[Any]") -> list[av.VideoFrame]:
        """Returns the frames that a packet completes. A damaged packet is noted and passed over, as a player does."""
        context = self.stream.codec_context
        try:
            frames = self.stream.decode(packet)
        except av.FFmpegError as error:  # each decoder has its own error for damage, and many have "not permitted"
            self._raise_unless_damage(error)
            self.bad_packets.add(packet.pos)
            return []
        self._aspects[context.height, context.width] = context.sample_aspect_ratio
        return frames

    def _raise_unless_damage(self, error: av.FFmpegError) -> None:
        """Raises for a frame over the limit, which fails as a damaged one does, but leaves its size or none behind."""
        context = self.stream.codec_context
        check_limit(self.limits, "frame_pixels", context.height * context.width)
        if isinstance(error, av.ArgumentError) and not context.width:
            raise MediaError(
                f"has a damaged header, or frames over the limit of {self.limits.frame_pixels:,.0f} pixels; "
                f"for those, raise {variable_of('frame_pixels')}"
            ) from error
        if isinstance(error, MemoryError):
            raise error

    def as_shown(self, frame: av.VideoFrame) -> Decoded:
        """Adds a frame's width in square pixels, and its turn. The first frame says how they are all turned."""
        if self._turn is None:
            self._turn = turn_of(frame)
        aspect = self._aspects.get((frame.height, frame.width))
        if self.container.format.name not in _FORMATS_WITHOUT_ASPECT:
            aspect = self.stream.sample_aspect_ratio or aspect
        width = max(1, round(frame.width * min(max(float(aspect or 1), 1 / _WIDEST_PIXEL), _WIDEST_PIXEL)))
        check_limit(self.limits, "frame_pixels", frame.height * width)
        return Decoded(frame, width, self._turn)

    def frames(self) -> Iterator[av.VideoFrame]:
        for packet in self.packets():
            yield from self.decode(packet)

    def frames_from_first_keyframe(self) -> Iterator[av.VideoFrame]:
        """Yields the frames of a stream that may have been joined anywhere. What fails before them is no damage."""
        packets = self.packets()
        for packet in islice(packets, _MAX_PACKETS_BEFORE_A_FRAME):
            if frames := self.decode(packet):
                self.bad_packets.clear()
                yield from frames
                for later in packets:
                    yield from self.decode(later)
                return


@contextmanager
def open_video(source: Encoded, limits: Limits, bad_packets: set[int | None] | None = None) -> Iterator[OpenVideo]:
    """Opens the main video stream of a file. Several openings of one video may share their `bad_packets`.

    FFmpeg gets an open file and never a name, which it might take for a URL or a pattern.
    """
    with open_encoded(source) as file:
        header = file.read(HEADER_BYTES)
        file.seek(0)
        with _open_stream(file, header, limits, set() if bad_packets is None else bad_packets) as video:
            check_limit(limits, "video_seconds", (video.container.duration or 0) / av.time_base)
            yield video


class _Pipe:
    """Gives FFmpeg what has arrived without waiting for more. It has no `seek`, so FFmpeg does not try to."""

    def __init__(self, file: BinaryIO) -> None:
        self._read = getattr(file, "read1", file.read)
        self.header = self._unread = file.read(HEADER_BYTES)
        self.stopped_by: BaseException | None = None

    def read(self, size: int) -> bytes:
        if self._unread:
            data, self._unread = self._unread[:size], self._unread[size:]
            return data
        if self.stopped_by is None:
            try:
                return bytes(self._read(size))
            except BaseException as error:  # Ctrl-C cannot pass through FFmpeg, so it is raised again behind it
                self.stopped_by = error
        return b""


@contextmanager
def open_pipe(file: BinaryIO, limits: Limits) -> Iterator[OpenVideo]:
    """Opens a video that cannot seek, and may never end."""
    pipe = _Pipe(file)
    if not pipe.header:
        raise MediaError("is empty")
    try:
        with _open_stream(pipe, pipe.header, limits, set()) as video:
            yield video
    except (MediaError, av.FFmpegError) as error:
        if image_format(pipe.header) and not video_format(pipe.header):
            raise MediaError("is a photo, and a stream must be a video; leave out --every and --window") from error
        if pipe.header[4:8] != b"ftyp":
            raise
        raise MediaError(f"cannot be read as a stream; {_NEEDS_SEEKING}") from error
    finally:
        if pipe.stopped_by:
            raise pipe.stopped_by
    warn_of_damage(file, video.bad_packets)


@contextmanager
def _open_stream(file: Any, header: bytes, limits: Limits, bad_packets: set[int | None]) -> Iterator[OpenVideo]:
    """Opens a video from an object whose first bytes are `header`. If that can only `read`, it may be endless."""
    options = _OPTIONS | ({} if hasattr(file, "seek") else {"analyzeduration": _STREAM_PROBE_MICROSECONDS})
    # This limit also holds while FFmpeg probes the file, and when the size changes in mid-stream.
    guard = {"max_pixels": str(int(min(limits.frame_pixels + _ALIGNMENT_ROOM, 2**31 - 1)))}
    demuxer = "mjpeg" if video_format(header) == "mjpeg" else None  # FFmpeg's own probe would take it for a photo
    try:
        container = av.open(file, "r", demuxer, options=guard, container_options=options, **_LENIENT_TAGS)
    except av.FFmpegError as error:
        raise MediaError("is not a photo or video in a known format, or its header is damaged") from error
    with container:
        stream = _main_stream(container)
        check_limit(limits, "frame_pixels", stream.codec_context.height * stream.codec_context.width)
        stream.codec_context.options = guard
        stream.codec_context.thread_count = min(cores(), _MAX_THREADS)
        yield OpenVideo(container, stream, bad_packets, limits)


def _main_stream(container: InputContainer) -> av.VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise MediaError("holds audio only, no video" if container.streams.audio else "holds no video")
    decodable = [stream for stream in streams if stream.codec_context]
    if not decodable:
        raise MediaError("is a video in a codec that FFmpeg cannot decode")
    return next((stream for stream in decodable if stream.disposition & Disposition.default), decodable[0])


def check_damage(bad_packets: int, packets: int) -> None:
    if bad_packets > max(1, _MAX_DAMAGE * packets):
        raise MediaError(f"is damaged: {bad_packets} of its {packets} packets cannot be decoded")


def warn_of_damage(source: object, bad_packets: set[int | None]) -> None:
    if bad_packets:
        warn_of_flaw(source, f"has damaged packets ({len(bad_packets)})")


def turn_of(frame: av.VideoFrame) -> Turn:
    """Returns what a frame's display matrix asks for: the nearest quarter turn, and its mirror if it has one."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Turn()
    # The matrix is 3x3, and its top left corner [[a, b], [c, d]] rotates and mirrors.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return Turn(swap=True, rows_back=b < 0, columns_back=c < 0)
    return Turn(rows_back=d < 0, columns_back=a < 0)
