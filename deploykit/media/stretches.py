"""Finds the time of each frame of a video, and cuts the frames into stretches of so many seconds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from deploykit.media.container import Opened
from deploykit.media.source import MediaError
from deploykit.media.timeline import NotSeekableError, Timeline

NO_FRAME = "is a video with no frame that can be decoded"


class Span(NamedTuple):
    """The start and end of a stretch, in seconds from the video's first frame."""

    start: float
    end: float


def frame_rate(video: Opened) -> float:
    """Returns the frames per second that FFmpeg guesses, or 25 if it has no guess."""
    return float(video.stream.guessed_rate or 25)


def listed_times(video: Opened, timeline: Timeline) -> Iterator[float]:
    """Yields the time of each frame in seconds, without decoding."""
    try:
        for index in range(timeline.count):
            yield _as_seconds(video, timeline.locate(index).pts)
    except NotSeekableError:
        raise MediaError("is damaged: its index does not match its frames") from None


def decoded_times(video: Opened) -> Iterator[float]:
    """Yields the time of each frame in seconds, by decoding the whole video."""
    rate = frame_rate(video)
    is_avi = video.container.format.name == "avi"
    for index, frame in enumerate(video.frames()):
        # An AVI has no presentation times, and those that FFmpeg makes up for it are out of order.
        ticks = frame.dts if is_avi else frame.pts
        if ticks is None:
            yield index / rate
        else:
            yield _as_seconds(video, ticks)


def _as_seconds(video: Opened, ticks: int) -> float:
    return float(ticks * (video.stream.time_base or 0))


def stretches(times: Iterable[float], seconds: float, frame_seconds: float) -> Iterator[tuple[Span, int, int]]:
    """Yields the span, the first frame's index and the number of frames of each stretch in which a frame starts.

    Args:
        times: The time of each frame, in seconds.
        seconds: The length of a stretch.
        frame_seconds: How long one frame shows.

    Raises:
        MediaError: There are no frames.
    """
    origin = 0.0
    elapsed = 0.0
    stretch = 0
    first_index = 0
    frame_count = 0
    for index, time in enumerate(times):
        if index == 0:
            origin = time
        elif time - origin <= elapsed:  # the clock jumped back, as where two recordings are joined
            origin = time - elapsed - frame_seconds
        elapsed = time - origin
        stretch_of_frame = int(elapsed / seconds + 1e-6)
        if stretch_of_frame > stretch:
            yield _rounded_span(stretch * seconds, (stretch + 1) * seconds), first_index, index - first_index
            stretch = stretch_of_frame
            first_index = index
        frame_count += 1
    if frame_count == 0:
        raise MediaError(NO_FRAME)
    end = min((stretch + 1) * seconds, elapsed + frame_seconds)
    yield _rounded_span(stretch * seconds, end), first_index, frame_count - first_index


def _rounded_span(start: float, end: float) -> Span:
    return Span(round(start, 6), round(end, 6))
