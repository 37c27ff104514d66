"""Samples a video that cannot seek and may never end, such as a camera on a pipe, in flat memory."""

import math
from collections.abc import Callable, Generator
from typing import BinaryIO, TypeVar

from deploykit.common.core.limits import Limits
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.runtime.media.container import open_pipe
from deploykit.runtime.media.frames import Frame, numbered
from deploykit.runtime.media.resize import Picture
from deploykit.runtime.media.video import Choose, SampledWindow
from deploykit.runtime.media.windows import span_of, window_at

T = TypeVar("T")


def live_windows(
    file: BinaryIO,
    seconds: float,
    choose: Choose,
    finish: Callable[[Picture], T],
    reduce_for: Preprocessing,
    limits: Limits,
) -> Generator[SampledWindow[T], None, None]:
    """Yields each window as soon as a frame of a later one arrives.

    It is sampled by time, at the stream's rate, since its number of frames is not known as it begins. Each wanted
    place takes the first frame at or after it. Places that no frame reaches take the window's last.
    """
    with open_pipe(file, limits) as video:
        frame_seconds = 1 / video.rate
        places = choose(max(1, math.floor(seconds / frame_seconds + 1e-6)))
        in_order = sorted(set(places))
        taken: list[tuple[int, T]] = []  # the index and the finished frame, for each wanted place that has passed

        def take(frame: Frame, places_passed: int) -> None:
            if missing := places_passed - len(taken):
                taken.extend([(frame.number, finish(frame.decoded.picture(reduce_for)))] * missing)

        def ended(last: Frame, end: float = math.inf) -> SampledWindow[T]:
            take(last, len(in_order))
            indices, frames = zip(*(taken[in_order.index(place)] for place in places), strict=True)
            taken.clear()
            return span_of(window_at(last.start, seconds), seconds, end), list(frames), indices

        previous = None
        for frame in numbered(video, video.frames_from_first_keyframe()):
            window = window_at(frame.start, seconds)
            if previous and window > window_at(previous.start, seconds):
                yield ended(previous)
            place = math.floor((frame.start - window * seconds) / frame_seconds + 0.25)  # containers round their times
            take(frame, sum(wanted <= place for wanted in in_order))
            previous = frame
        yield ended(frame, frame.start + frame_seconds)
