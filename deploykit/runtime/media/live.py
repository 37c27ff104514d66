"""Samples a video that cannot seek and may never end, such as a camera on a pipe, in flat memory."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import BinaryIO, TypeVar

import av

from deploykit.common.core.filetypes import HEADER_BYTES, image_format, video_format
from deploykit.common.core.limits import Limits
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.runtime.media.container import OpenVideo, open_stream
from deploykit.runtime.media.conversion import Converter
from deploykit.runtime.media.resize import Picture
from deploykit.runtime.media.source import MediaError, warn_of_flaw
from deploykit.runtime.media.video import Choose
from deploykit.runtime.media.windows import NO_FRAME, Clock, Span, frame_rate, frame_time, span_of, window_at

T = TypeVar("T")

_MAX_PACKETS_BEFORE_A_FRAME = 3000  # far more than lie between two keyframes
_NEEDS_SEEKING = "an MP4 or MOV usually needs seeking, so name its file, or pipe `ffmpeg -i FILE -f mpegts -`"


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


def live_windows(
    file: BinaryIO,
    seconds: float,
    choose: Choose,
    finish: Callable[[Picture], T],
    reduce_for: Preprocessing,
    limits: Limits,
) -> Generator[tuple[Span, list[T], tuple[int, ...]], None, None]:
    """Yields each window as soon as a frame of a later one arrives, with its chosen frames and their indices."""
    with open_pipe(file, limits) as video:
        convert = Converter(video, reduce_for)
        yield from _sampled(video, seconds, choose, lambda frame: finish(convert(frame)))


@contextmanager
def open_pipe(file: BinaryIO, limits: Limits) -> Iterator[OpenVideo]:
    pipe = _Pipe(file)
    if not pipe.header:
        raise MediaError("is empty")
    try:
        with open_stream(pipe, pipe.header, limits) as video:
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
    if video.bad_packets:
        warn_of_flaw(file, f"has damaged packets ({len(video.bad_packets)})")


def frames_from_first_keyframe(video: OpenVideo) -> Iterator[av.VideoFrame]:
    """Yields the frames of a stream that may have been joined anywhere. What fails before the first is no damage."""
    packets = video.packets()
    for packet in islice(packets, _MAX_PACKETS_BEFORE_A_FRAME):
        if frames := video.decode(packet):
            video.bad_packets.clear()
            yield from frames
            for later in packets:
                yield from video.decode(later)
            return


def _sampled(
    video: OpenVideo, seconds: float, choose: Choose, finish: Callable[[av.VideoFrame], T]
) -> Generator[tuple[Span, list[T], tuple[int, ...]], None, None]:
    """Samples each window by time, at the stream's rate, since its number of frames is not known as it begins.

    Each wanted place takes the first frame at or after it. Places that no frame reaches take the window's last.
    """
    frame_seconds = 1 / frame_rate(video)
    places = choose(max(1, math.floor(seconds / frame_seconds + 1e-6)))
    in_order = sorted(set(places))
    window = 0
    taken: list[tuple[int, T]] = []  # the index and the finished frame, for each wanted place that has passed
    last: tuple[int, av.VideoFrame] | None = None

    def ended(index: int, frame: av.VideoFrame, end: float = math.inf) -> tuple[Span, list[T], tuple[int, ...]]:
        if missing := len(in_order) - len(taken):
            taken.extend([(index, finish(frame))] * missing)
        indices, frames = zip(*(taken[in_order.index(place)] for place in places), strict=True)
        return span_of(window, seconds, end), list(frames), indices

    clock = Clock(frame_seconds)
    for index, frame in enumerate(frames_from_first_keyframe(video)):
        elapsed = clock.elapsed_at(frame_time(video, frame, index))
        if last and window_at(elapsed, seconds) > window:
            yield ended(*last)
            window, taken = window_at(elapsed, seconds), []
        place = math.floor((elapsed - window * seconds) / frame_seconds + 0.25)  # containers round their times
        if reached := sum(wanted <= place for wanted in in_order) - len(taken):
            taken += [(index, finish(frame))] * reached
        last = index, frame
    if last is None:
        raise MediaError(NO_FRAME)
    yield ended(*last, elapsed + frame_seconds)
