"""Decodes chosen frames of a video: by seeking where that is exact, and from the start otherwise.

Either way, frame n is the one that a full decode would give as its n-th.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import Generic, TypeVar

import av

from deploykit.common.core.limits import Limits
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.host.cancellation import Cancellation, current_cancellation
from deploykit.common.host.cpu import cores
from deploykit.runtime.media.container import OpenVideo, check_damage, open_video, warn_of_damage
from deploykit.runtime.media.conversion import Decoded
from deploykit.runtime.media.resize import Picture
from deploykit.runtime.media.source import Encoded, MediaError, name_of
from deploykit.runtime.media.timeline import NotSeekableError, SeekPoint, Timeline, count_packets, read_timeline
from deploykit.runtime.media.truncation import check_complete
from deploykit.runtime.media.windows import NO_FRAME, Span, decoded_times, listed_times, split_into_windows

log = logging.getLogger(__name__)

T = TypeVar("T")
Choose = Callable[[int], Sequence[int]]
"""Takes a number of frames and returns the indices that are wanted, in any order and with repeats."""
SampledWindow = tuple[Span, list[T], tuple[int, ...]]
"""The span of a window, its chosen frames, and their indices in the whole video."""

_MAX_DECODERS = 4  # each holds a dozen frames or more


@dataclass(frozen=True)
class Video(Generic[T]):
    """A video to take frames from. Making one raises MediaError if the file was cut short."""

    source: Encoded
    limits: Limits
    finish: Callable[[Picture], T]
    """Gives what is kept of a frame, so that no more than one is held at its full size."""
    reduce_for: Preprocessing | None = None
    keyframes: bool = False
    """Whether to take the keyframe nearest to each chosen frame in its place."""
    _bad_packets: set[int | None] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        check_complete(self.source)

    def sample(self, choose: Choose) -> tuple[list[T], tuple[int, ...]]:
        """Returns the chosen frames, and their indices. Slight damage gets a notice, and worse raises MediaError."""
        try:
            with self._open() as video:
                timeline = read_timeline(video)
                indices = self._moved(timeline, choose(timeline.count), range(timeline.count))
                frames = self._seek_side_by_side(video, _points(timeline, indices))
        except NotSeekableError:
            self._say_if_keyframes_are_unknown()
            frames, indices = self._sample_in_order(choose)
        warn_of_damage(self.source, self._bad_packets)
        return [frames[index] for index in indices], indices

    def _sample_in_order(self, choose: Choose) -> tuple[dict[int, T], tuple[int, ...]]:
        with self._open() as video:
            count = count_packets(video)
        # Packets are only a guess at the number of frames. If it was wrong, a second pass has the true number.
        for _ in range(2):
            if count == 0:
                raise MediaError(NO_FRAME)
            indices = tuple(choose(count))
            with self._open() as video:
                reader = InOrder(video)
                frames = self._finished(reader.take(indices))
                decoded = reader.count()
            check_damage(len(self._bad_packets), count)
            if decoded == count:
                return frames, indices
            count = decoded
        raise MediaError("changed while it was read")

    def windows(self, seconds: float, choose: Choose) -> Generator[SampledWindow[T], None, None]:
        """Samples each window of so many seconds by itself. One in which no frame starts is left out."""
        with ExitStack() as cleanup:
            cursor = FrameCursor(self, cleanup)
            for span, first, count in cursor.windows(seconds):
                chosen = [first + index for index in choose(count)]
                frames, indices = cursor.take(chosen, within=range(first, first + count))
                yield span, frames, indices
        warn_of_damage(self.source, self._bad_packets)

    def _moved(self, timeline: Timeline, indices: Iterable[int], within: range) -> tuple[int, ...]:
        """Moves each frame to its nearest keyframe if `keyframes` is set, unless that would leave its window."""
        if not self.keyframes:
            return tuple(indices)
        nearest = ((index, timeline.nearest_keyframe(index)) for index in indices)
        return tuple(keyframe if keyframe in within else index for index, keyframe in nearest)

    def _say_if_keyframes_are_unknown(self) -> None:
        if self.keyframes:
            log.warning(
                "%s does not allow seeking, so its exact frames are taken and not keyframes.", name_of(self.source)
            )

    def _open(self) -> AbstractContextManager[OpenVideo]:
        return open_video(self.source, self.limits, self._bad_packets)

    def _finished(self, frames: Iterable[tuple[int, Decoded]]) -> dict[int, T]:
        return {index: self.finish(frame.picture(self.reduce_for)) for index, frame in frames}

    def _seek_side_by_side(self, video: OpenVideo, points: Mapping[int, SeekPoint]) -> dict[int, T]:
        """Decodes frames on several threads. Those that follow different keyframes need nothing of each other."""
        groups = [dict(run) for _, run in groupby(points.items(), key=lambda entry: entry[1].keyframe_pts)]
        helpers = min(cores(), _MAX_DECODERS, len(groups)) - 1
        # Longest first, and each decoder takes the next when it is free. Threads can share a list's iterator.
        waiting = iter(sorted(groups, key=_ticks_to_decode, reverse=True))

        def work(own: OpenVideo) -> dict[int, T]:
            if helpers:
                own.stream.codec_context.thread_count = 1
            seeker = Seeker(own)
            return self._finished(chain.from_iterable(map(seeker.take, waiting)))

        def help_out() -> dict[int, T]:
            with self._open() as own:
                return work(own)

        helping = Cancellation(current_cancellation())
        with ThreadPoolExecutor(max(1, helpers)) as pool:
            try:
                futures = [pool.submit(helping.run, help_out) for _ in range(helpers)]
                frames = work(video)
                for future in futures:
                    frames |= future.result()
            finally:
                helping.cancel()
        return frames


class FrameCursor(Generic[T]):
    """Takes frames from a video, each time later ones, at the cost of one pass at most. It seeks while that is exact.

    The video stays open until `cleanup` closes.
    """

    def __init__(self, video: Video[T], cleanup: ExitStack) -> None:
        self._video = video
        self._reopen: Callable[[], OpenVideo] = lambda: cleanup.enter_context(video._open())
        self._scout = self._reopen()  # a timeline moves its container's position, so it gets a container of its own
        self._timeline: Timeline | None = None
        with suppress(NotSeekableError):
            self._timeline = read_timeline(self._scout)
        self._seeker = Seeker(self._reopen())
        self._in_order: InOrder | None = None
        """Once seeking has failed, this reads all the frames that are left."""

    def windows(self, seconds: float) -> Iterator[tuple[Span, int, int]]:
        """Yields the span, the first frame's index and the number of frames of each window of so many seconds."""
        times = decoded_times(self._reopen()) if self._timeline is None else listed_times(self._scout, self._timeline)
        return split_into_windows(times, seconds, 1 / self._scout.rate)

    def take(self, chosen: Sequence[int], within: range = range(0)) -> tuple[list[T], tuple[int, ...]]:
        """Returns the chosen frames, and their indices. A keyframe takes a frame's place only if it lies `within`.

        Raises:
            MediaError: The video ends before one of the frames.
        """
        if self._timeline is not None and self._in_order is None and max(chosen) < self._timeline.count:
            with suppress(NotSeekableError):
                indices = self._video._moved(self._timeline, chosen, within)
                frames = self._video._finished(self._seeker.take(_points(self._timeline, indices)))
                return [frames[index] for index in indices], indices
        if self._in_order is None:
            self._video._say_if_keyframes_are_unknown()
            self._in_order = InOrder(self._reopen())
        frames = self._video._finished(self._in_order.take(chosen))
        if missing := set(chosen) - frames.keys():
            raise MediaError(f"is damaged before its frame {min(missing)}")
        return [frames[index] for index in chosen], tuple(chosen)


def _points(timeline: Timeline, indices: Iterable[int]) -> dict[int, SeekPoint]:
    return {index: timeline.locate(index) for index in sorted(set(indices))}


def _ticks_to_decode(group: Mapping[int, SeekPoint]) -> int:
    """Returns the time from a group's keyframe to its last wanted frame."""
    last = max(group.values())
    return last.pts - last.keyframe_pts


class Seeker:
    """Reaches each frame from the keyframe before it."""

    def __init__(self, video: OpenVideo) -> None:
        self._video = video
        self._decoded: Iterator[av.VideoFrame] = iter(())
        self._last_pts: int | None = None
        self._wanted: set[int] = set()

    def take(self, points: Mapping[int, SeekPoint]) -> Iterator[tuple[int, Decoded]]:
        """Yields the frames at `points`, which must be in order. Raises NotSeekableError if one is not reached."""
        # Changed in place, because a decode that an earlier call started still reads this set.
        self._wanted.clear()
        self._wanted.update(point.pts for point in points.values())
        for index, point in points.items():
            is_on_the_way = self._last_pts is not None and point.keyframe_pts <= self._last_pts < point.pts
            if not is_on_the_way:
                self._decoded = _decode_from(self._video, point.keyframe_pts, self._wanted)
            yield index, self._video.as_shown(self._decode_up_to(point.pts))
            self._last_pts = point.pts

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


class InOrder:
    """Decodes every frame from the start."""

    def __init__(self, video: OpenVideo) -> None:
        self._video = video
        self._decoded = video.frames()
        self._next_index = 0

    def take(self, indices: Iterable[int]) -> Iterator[tuple[int, Decoded]]:
        """Yields as many of these frames as the video has. They must lie after the ones taken before."""
        wanted = set(indices)
        for frame in islice(self._decoded, max(0, max(wanted) + 1 - self._next_index)):
            if self._next_index in wanted:
                yield self._next_index, self._video.as_shown(frame)
            self._next_index += 1

    def count(self) -> int:
        """Decodes the rest of the video, and returns its number of frames."""
        return self._next_index + sum(1 for _ in self._decoded)
