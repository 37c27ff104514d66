"""Decodes chosen frames of a video: by seeking where that is exact, and from the start otherwise.

Either way, frame n is the one that a full decode would give as its n-th.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

import av

from deploykit.core.limits import Limits
from deploykit.core.preprocessing import Preprocessing
from deploykit.host.cancellation import Cancellation, current_cancellation
from deploykit.host.cpu import cores
from deploykit.media.container import Converter, Opened, open_video
from deploykit.media.resize import Picture
from deploykit.media.source import Encoded, MediaError, open_encoded, warn_of_flaw
from deploykit.media.timeline import NotSeekableError, Spot, Timeline, count_packets, read_timeline
from deploykit.media.truncation import check_complete

T = TypeVar("T")
Choose = Callable[[int], Sequence[int]]
"""From a number of frames to the indices that are wanted, in any order and with repeats."""

_MOST_DECODERS = 4  # each holds a dozen frames or more
_MOST_DAMAGE = 0.25  # the share of packets that may be bad in a video that still gets an answer
_NO_FRAME = "is a video with no frame that can be decoded"


class Span(NamedTuple):
    """Seconds from the first frame."""

    start: float
    end: float


@dataclass(frozen=True)
class Video(Generic[T]):
    source: Encoded
    limits: Limits
    finish: Callable[[Picture], T]
    """Gives what is kept of a frame, so that no more than one is held at its full size."""
    reduce_for: Preprocessing | None = None
    _bad_packets: set[int | None] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        with open_encoded(self.source) as file:
            check_complete(file)

    def sample(self, choose: Choose) -> tuple[list[T], tuple[int, ...]]:
        """The chosen frames, and their indices."""
        sampled = self._sample(choose)
        self._report_damage()
        return sampled

    def _sample(self, choose: Choose) -> tuple[list[T], tuple[int, ...]]:
        with suppress(NotSeekableError), self._open() as video:
            timeline = read_timeline(video, self.limits)
            indices = tuple(choose(timeline.count))
            frames = self._seek_side_by_side(video, _spots(timeline, indices))
            return [frames[index] for index in indices], indices
        with self._open() as video:
            count = count_packets(video, self.limits)
        for _ in range(2):  # packets are only a guess at the number of frames
            if not count:
                break
            indices = tuple(choose(count))
            with self._open() as video:
                reader = _InOrder(video, self._finisher(video))
                frames = reader.take(indices)
                decoded = reader.count()
            if len(self._bad_packets) > max(1, _MOST_DAMAGE * count):
                raise MediaError(f"is damaged: {len(self._bad_packets)} of its {count} packets cannot be decoded")
            if decoded == count:
                return [frames[index] for index in indices], indices
            count = decoded
        raise MediaError("changed while it was read" if count else _NO_FRAME)

    def windows(self, seconds: float, choose: Choose) -> Generator[tuple[Span, list[T], tuple[int, ...]], None, None]:
        """Samples each stretch of so many seconds by itself. One in which no frame starts is left out."""
        with ExitStack() as stack:

            def reopen() -> Opened:
                return stack.enter_context(self._open())

            scout, video = reopen(), reopen()
            timeline, seeker, in_order = None, _Seeker(video, self._finisher(video)), None
            with suppress(NotSeekableError):
                timeline = read_timeline(scout, self.limits)
            times = _listed_times(scout, timeline) if timeline else _decoded_times(reopen())
            for span, first, count in _stretches(times, seconds, 1 / float(video.stream.guessed_rate or 25)):
                indices = tuple(first + index for index in choose(count))
                if timeline and not in_order:
                    with suppress(NotSeekableError):
                        frames = seeker.take(_spots(timeline, indices))
                        yield span, [frames[index] for index in indices], indices
                        continue
                in_order = in_order or _InOrder(video := reopen(), self._finisher(video))
                if len(frames := in_order.take(indices)) < len(set(indices)):
                    raise MediaError(f"is damaged after {span.start:g} seconds")
                yield span, [frames[index] for index in indices], indices
        self._report_damage()

    def _open(self) -> AbstractContextManager[Opened]:
        return open_video(self.source, self.limits, self._bad_packets)

    def _report_damage(self) -> None:
        if self._bad_packets:
            warn_of_flaw(self.source, f"has damaged packets ({len(self._bad_packets)})")

    def _finisher(self, video: Opened) -> Callable[[av.VideoFrame], T]:
        convert = Converter(video.stream, self.reduce_for)
        return lambda frame: self.finish(convert(frame))

    def _seek_side_by_side(self, video: Opened, spots: Mapping[int, Spot]) -> dict[int, T]:
        """Frames that follow different keyframes need nothing of each other, so several decoders share them."""
        groups = [dict(group) for _, group in groupby(spots.items(), lambda entry: entry[1].keyframe_pts)]
        helpers = min(cores(), _MOST_DECODERS, len(groups)) - 1
        # Longest first, and each decoder takes the next when it is free. Threads can share a list's iterator.
        waiting = iter(sorted(groups, key=lambda group: max(group.values()).keyframe_pts - max(group.values()).pts))

        def work(own: Opened) -> dict[int, T]:
            if helpers:
                own.stream.codec_context.thread_count = 1
            seeker = _Seeker(own, self._finisher(own))
            return {index: frame for group in waiting for index, frame in seeker.take(group).items()}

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


def _spots(timeline: Timeline, indices: Iterable[int]) -> dict[int, Spot]:
    return {index: timeline.locate(index) for index in sorted(set(indices))}


class _Seeker(Generic[T]):
    def __init__(self, video: Opened, finish: Callable[[av.VideoFrame], T]) -> None:
        self._video, self._finish = video, finish
        self._decoded: Iterator[av.VideoFrame] = iter(())
        self._position: int | None = None
        self._wanted: set[int] = set()

    def take(self, spots: Mapping[int, Spot]) -> dict[int, T]:
        """`spots` are in order. Raises NotSeekableError if one is not reached."""
        self._wanted.clear()
        self._wanted.update(spot.pts for spot in spots.values())
        frames = {}
        for index, (keyframe, pts) in spots.items():
            if self._position is None or not keyframe <= self._position < pts:
                self._decoded = _decode_from(self._video, keyframe, self._wanted)
            frame = next((frame for frame in self._decoded if frame.pts is None or frame.pts >= pts), None)
            if frame is None or frame.pts != pts or frame.is_corrupt:
                raise NotSeekableError
            self._position, frames[index] = pts, self._finish(frame)
        return frames


def _decode_from(video: Opened, keyframe_pts: int, wanted: set[int]) -> Iterator[av.VideoFrame]:
    context = video.stream.codec_context
    may_skip = context.codec.canonical_name != "av1"  # its decoder reads the setting once, as it opens
    video.container.seek(keyframe_pts, stream=video.stream)
    for packet in video.packets():
        # A frame that no other refers to need not be decoded, unless it is wanted or a later call may want it.
        passed_over = may_skip and packet.pts is not None and packet.pts not in wanted and packet.pts < max(wanted)
        context.skip_frame = "NONREF" if passed_over else "DEFAULT"
        yield from video.decode(packet)


class _InOrder(Generic[T]):
    def __init__(self, video: Opened, finish: Callable[[av.VideoFrame], T]) -> None:
        self._decoded, self._finish, self._next = video.frames(), finish, 0

    def take(self, indices: Iterable[int]) -> dict[int, T]:
        """Those of the frames that there are. They must lie after the ones taken before."""
        wanted, frames = set(indices), dict[int, T]()
        while len(frames) < len(wanted) and (frame := next(self._decoded, None)) is not None:
            if self._next in wanted:
                frames[self._next] = self._finish(frame)
            self._next += 1
        return frames

    def count(self) -> int:
        return self._next + sum(1 for _ in self._decoded)


def _listed_times(video: Opened, timeline: Timeline) -> Iterator[float]:
    try:
        yield from (
            float(timeline.locate(index).pts * (video.stream.time_base or 0)) for index in range(timeline.count)
        )
    except NotSeekableError:
        raise MediaError("is damaged: its index does not match its frames") from None


def _decoded_times(video: Opened) -> Iterator[float]:
    """An AVI has no presentation times, and those that FFmpeg makes up for it are out of order."""
    rate, is_avi = float(video.stream.guessed_rate or 25), video.container.format.name == "avi"
    for index, frame in enumerate(video.frames()):
        ticks = frame.dts if is_avi else frame.pts
        yield index / rate if ticks is None else float(ticks * (video.stream.time_base or 0))


def _stretches(times: Iterable[float], seconds: float, frame_seconds: float) -> Iterator[tuple[Span, int, int]]:
    """Each with its first frame and its number of frames."""
    origin, latest, number, first, index = None, 0.0, 0, 0, -1
    for index, time in enumerate(times):
        origin = time if origin is None else origin
        if index and time - origin <= latest:  # the clock jumped back, as where two recordings are joined
            origin = time - latest - frame_seconds
        latest = time - origin
        if (own := int(latest / seconds + 1e-6)) > number:
            yield Span(round(number * seconds, 6), round((number + 1) * seconds, 6)), first, index - first
            number, first = own, index
    if index < 0:
        raise MediaError(_NO_FRAME)
    end = min((number + 1) * seconds, latest + frame_seconds)
    yield Span(round(number * seconds, 6), round(end, 6)), first, index + 1 - first
