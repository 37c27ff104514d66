"""The two ways to reach chosen frames of an open video: by seeking, and by decoding every frame in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Generic, TypeVar

import av

from deploykit.runtime.media.container import OpenVideo
from deploykit.runtime.media.timeline import NotSeekableError, SeekPoint

T = TypeVar("T")


class Seeker(Generic[T]):
    """Reaches each frame from the keyframe before it, and keeps what `finish` makes of the frame."""

    def __init__(self, video: OpenVideo, finish: Callable[[av.VideoFrame], T]) -> None:
        self._video = video
        self._finish = finish
        self._decoded: Iterator[av.VideoFrame] = iter(())
        self._last_pts: int | None = None
        self._wanted: set[int] = set()

    def take(self, points: Mapping[int, SeekPoint]) -> dict[int, T]:
        """Returns the frames at `points`, which must be in order. Raises NotSeekableError if one is not reached."""
        # Changed in place, because a decode that an earlier call started still reads this set.
        self._wanted.clear()
        self._wanted.update(point.pts for point in points.values())
        frames = {}
        for index, point in points.items():
            is_on_the_way = self._last_pts is not None and point.keyframe_pts <= self._last_pts < point.pts
            if not is_on_the_way:
                self._decoded = _decode_from(self._video, point.keyframe_pts, self._wanted)
            frames[index] = self._finish(self._decode_up_to(point.pts))
            self._last_pts = point.pts
        return frames

    def _decode_up_to(self, pts: int) -> av.VideoFrame:
        for frame in self._decoded:
            if frame.pts is not None and frame.pts < pts:
                continue
            if frame.pts == pts and not frame.is_corrupt:
                return frame
            break
        raise NotSeekableError


def _decode_from(video: OpenVideo, keyframe_pts: int, wanted: set[int]) -> Iterator[av.VideoFrame]:
    context = video.stream.codec_context
    may_skip = context.codec.canonical_name != "av1"  # its decoder reads the setting once, as it opens
    video.container.seek(keyframe_pts, stream=video.stream)
    for packet in video.packets():
        # A frame that no other refers to need not be decoded, unless it is wanted or a later call may want it.
        passed_over = may_skip and packet.pts is not None and packet.pts not in wanted and packet.pts < max(wanted)
        context.skip_frame = "NONREF" if passed_over else "DEFAULT"
        yield from video.decode(packet)


class InOrder(Generic[T]):
    """Decodes every frame from the start, and keeps what `finish` makes of the wanted ones."""

    def __init__(self, video: OpenVideo, finish: Callable[[av.VideoFrame], T]) -> None:
        self._decoded = video.frames()
        self._finish = finish
        self._next_index = 0

    def take(self, indices: Iterable[int]) -> dict[int, T]:
        """Returns as many of these frames as the video has. They must lie after the ones taken before."""
        wanted = set(indices)
        frames: dict[int, T] = {}
        for frame in islice(self._decoded, max(0, max(wanted) + 1 - self._next_index)):
            if self._next_index in wanted:
                frames[self._next_index] = self._finish(frame)
            self._next_index += 1
        return frames

    def count(self) -> int:
        """Decodes the rest of the video, and returns its number of frames."""
        return self._next_index + sum(1 for _ in self._decoded)
