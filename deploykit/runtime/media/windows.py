"""Finds the time of each frame of a video, and cuts the frames into windows of so many seconds."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import av

from deploykit.runtime.media.container import OpenVideo
from deploykit.runtime.media.source import MediaError
from deploykit.runtime.media.timeline import NotSeekableError, Timeline

NO_FRAME = "is a video with no frame that can be decoded"


class Span(NamedTuple):
    """The start and end of a window, in seconds from the video's first frame."""

    start: float
    end: float


class Clock:
    """Counts the seconds from a video's first frame. They only ever rise."""

    def __init__(self, frame_seconds: float) -> None:
        self._frame_seconds = frame_seconds
        self._origin: float | None = None
        self.elapsed = 0.0

    def elapsed_at(self, time: float) -> float:
        """Takes the time of each frame in turn."""
        if self._origin is None:
            self._origin = time
        elif time - self._origin <= self.elapsed:  # the time jumped back, as where two recordings are joined
            self._origin = time - self.elapsed - self._frame_seconds
        self.elapsed = time - self._origin
        return self.elapsed


def listed_times(video: OpenVideo, timeline: Timeline) -> Iterator[float]:
    """Yields the time of each frame in seconds, without decoding."""
    try:
        for index in range(timeline.count):
            yield _as_seconds(video, timeline.locate(index).pts)
    except NotSeekableError:
        raise MediaError("is damaged: its index does not match its frames") from None


def decoded_times(video: OpenVideo) -> Iterator[float]:
    """Yields the time of each frame in seconds, by decoding the whole video."""
    for index, frame in enumerate(video.frames()):
        yield frame_time(video, frame, index)


def frame_time(video: OpenVideo, frame: av.VideoFrame, index: int) -> float:
    # An AVI has no presentation times, and those that FFmpeg makes up for it are out of order.
    ticks = frame.dts if video.container.format.name == "avi" else frame.pts
    if ticks is None:
        return index / video.rate
    return _as_seconds(video, ticks)


def _as_seconds(video: OpenVideo, ticks: int) -> float:
    return float(ticks * (video.stream.time_base or 0))


def split_into_windows(times: Iterable[float], seconds: float, frame_seconds: float) -> Iterator[tuple[Span, int, int]]:
    """Yields the span, the first frame's index and the number of frames of each window in which a frame starts.

    `times` has the time of each frame, which shows for `frame_seconds`. Raises MediaError if there are none.
    """
    clock, first_index = Clock(frame_seconds), 0
    for window, frames in groupby(window_at(clock.elapsed_at(time), seconds) for time in times):
        count = sum(1 for _ in frames)  # which takes the clock past this window, unless it is the last
        yield span_of(window, seconds, clock.elapsed + frame_seconds), first_index, count
        first_index += count
    if not first_index:
        raise MediaError(NO_FRAME)


def window_at(elapsed: float, seconds: float) -> int:
    return int(elapsed / seconds + 1e-6)


def span_of(window: int, seconds: float, end_of_video: float = math.inf) -> Span:
    return Span(round(window * seconds, 6), round(min((window + 1) * seconds, end_of_video), 6))
