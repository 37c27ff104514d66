"""Decodes every frame of a file or a pipe, in order and in flat memory."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import BinaryIO, NamedTuple

import av

from deploykit.common.core.limits import Limits
from deploykit.runtime.media.container import OpenVideo, check_damage, open_pipe, open_video, warn_of_damage
from deploykit.runtime.media.conversion import Decoded
from deploykit.runtime.media.python_objects import is_stream
from deploykit.runtime.media.source import Encoded, MediaError, blaming, check_limit
from deploykit.runtime.media.truncation import check_complete
from deploykit.runtime.media.windows import NO_FRAME, Clock, frame_time

_MAX_WAIT_SECONDS = 0.1  # so that a model which keeps up loses no frame of the bursts in which they arrive
_MAX_WAITING_FRAMES = 16


class Frame(NamedTuple):
    number: int
    start: float
    """In seconds from the first frame."""
    rate: float
    """The video's frames per second."""
    decoded: Decoded


def every_frame(source: Encoded | BinaryIO, limits: Limits, in_real_time: bool) -> Generator[Frame, None, None]:
    """Yields each frame. With `in_real_time`, a file's come no sooner than a camera would send them.

    Raises:
        InputError: The video cannot be read, or is damaged further on.
    """
    with blaming(source):
        if is_stream(source):
            with open_pipe(source, limits) as video:
                yield from numbered(video, video.frames_from_first_keyframe())
        else:
            yield from _of_file(source, limits, in_real_time)  # type: ignore[arg-type]


def _of_file(source: Encoded, limits: Limits, in_real_time: bool) -> Iterator[Frame]:
    check_complete(source)
    with open_video(source, limits) as video:
        began = time.monotonic()
        for frame in numbered(video, video.frames()):
            check_limit(limits, "video_frames", frame.number + 1)
            if in_real_time:
                time.sleep(max(0, began + frame.start - time.monotonic()))
            yield frame
    bad = len(video.bad_packets)
    check_damage(bad, bad + frame.number + 1)
    warn_of_damage(source, video.bad_packets)


def numbered(video: OpenVideo, frames: Iterator[av.VideoFrame]) -> Iterator[Frame]:
    """Gives each of a video's frames its number and time. Raises MediaError if there are none."""
    rate, number = video.rate, -1
    clock = Clock(1 / rate)
    for number, frame in enumerate(frames):
        yield Frame(number, clock.elapsed_at(frame_time(video, frame, number)), rate, video.as_shown(frame))
    if number < 0:
        raise MediaError(NO_FRAME)


class FreshFrames:
    """Reads a camera at its own pace, on a thread, and drops the frames that have waited too long to be taken."""

    def __init__(self, frames: Generator[Frame, None, None]) -> None:
        self.dropped = 0
        self._waiting: deque[tuple[float, Frame]] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._failure: BaseException | None = None
        # A daemon, because a camera may fall silent for ever.
        self._reader = threading.Thread(target=self._read, args=(frames,), name="deploykit-camera", daemon=True)
        self._reader.start()

    def __iter__(self) -> Iterator[Frame]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._ended)
                self._drop_stale()
                if not self._waiting:
                    break
                _, frame = self._waiting.popleft()
            yield frame
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._end()
        self._reader.join(timeout=1)  # Python aborts at its exit if a thread is still reading `sys.stdin`

    def _read(self, frames: Generator[Frame, None, None]) -> None:
        try:
            with closing(frames):
                for frame in frames:
                    with self._changed:
                        if self._ended:
                            return
                        self._waiting.append((time.monotonic(), frame))
                        self._drop_stale()
                        self._changed.notify()
        except BaseException as error:  # raised again on the thread that takes the frames
            self._failure = error
        self._end()

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _drop_stale(self) -> None:
        """Always keeps the newest."""
        waiting, too_early = self._waiting, time.monotonic() - _MAX_WAIT_SECONDS
        while len(waiting) > _MAX_WAITING_FRAMES or (len(waiting) > 1 and waiting[0][0] < too_early):
            waiting.popleft()
            self.dropped += 1
