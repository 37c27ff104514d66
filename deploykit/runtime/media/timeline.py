"""Finds the time of a video's n-th frame, and the keyframe before it, without decoding.

The frame count in a header is often zero or wrong, so it is never used by itself.
"""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from deploykit.runtime.media.container import OpenVideo
from deploykit.runtime.media.source import check_limit

# Here one packet is one frame and carries its presentation time.
_SEEKABLE_FORMATS = ("mov", "matroska")
_SEEKABLE_CODECS = ("h264", "hevc", "vp9", "av1", "mpeg4", "mjpeg", "prores")
_INDEXED_FROM_FRAMES = 2000


class SeekPoint(NamedTuple):
    """The presentation times of a frame, and of the keyframe from which it can be decoded."""

    keyframe_pts: int
    pts: int


class NotSeekableError(Exception):
    """The frames cannot be told from the packets, so the video must be decoded from its start."""


def read_timeline(video: OpenVideo) -> "Timeline":
    """Returns a video's timeline, or raises NotSeekableError. Each use of it may move the container's position."""
    layout = video.container.format.name.split(",")[0]
    check_limit(video.limits, "video_frames", len(video.stream.index_entries))
    if layout not in _SEEKABLE_FORMATS or video.stream.codec_context.codec.canonical_name not in _SEEKABLE_CODECS:
        raise NotSeekableError
    if layout == "mov" and _has_long_and_complete_index(video):
        return _Indexed(video)
    return _Scanned(video)


def _has_long_and_complete_index(video: OpenVideo) -> bool:
    entries = video.stream.index_entries
    if len(entries) < _INDEXED_FROM_FRAMES:
        return False
    # A fragmented MP4 lists only some of its frames, and an edit list hides some.
    return len(entries) == video.stream.frames and all(entry.size and not entry.is_discard for entry in entries)


def count_packets(video: OpenVideo) -> int:
    """Counts the packets of a video that is not seekable, as a guess at its number of frames."""
    packets = (packet for packet in video.packets() if packet.size and not packet.is_discard)
    limit = int(min(video.limits.video_frames, 2**62))  # the limit may be infinite
    count = sum(1 for _ in islice(packets, limit + 1))
    check_limit(video.limits, "video_frames", count)
    return count


def _position_of_nearest(ascending: Sequence[int], value: int) -> int:
    """Finds the number that is nearest to `value`. Of two that are equally near, the earlier one counts."""
    after = bisect_right(ascending, value)
    neighbours = [position for position in (after - 1, after) if 0 <= position < len(ascending)]
    return min(neighbours, key=lambda position: abs(ascending[position] - value))


class _Scanned:
    """A timeline that is made by reading every packet."""

    def __init__(self, video: OpenVideo) -> None:
        shown, keyframes = array("q"), array("q")
        for packet in video.packets():
            if not packet.size:
                continue
            if packet.pts is None:
                raise NotSeekableError
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            if not packet.is_discard:
                shown.append(packet.pts)
                check_limit(video.limits, "video_frames", len(shown))
        self._frames = np.unique(shown)
        self._keyframes = sorted(keyframes)
        self.count = len(shown)
        if not keyframes or not shown:
            raise NotSeekableError
        has_repeated_times = len(self._frames) != self.count
        starts_before_a_keyframe = self._frames[0] < self._keyframes[0]
        if has_repeated_times or starts_before_a_keyframe:
            raise NotSeekableError

    def locate(self, index: int) -> SeekPoint:
        pts = int(self._frames[index])
        return SeekPoint(self._keyframes[bisect_right(self._keyframes, pts) - 1], pts)

    def nearest_keyframe(self, index: int) -> int:
        """Returns the index of the keyframe that is nearest to a frame."""
        shown = self._indices_of_keyframes
        if not shown:  # an edit list hides them all
            return index
        return shown[_position_of_nearest(shown, index)]

    @cached_property
    def _indices_of_keyframes(self) -> list[int]:
        return np.flatnonzero(np.isin(self._frames, self._keyframes)).tolist()


class _Indexed:
    """A timeline that reads only the groups of pictures asked for, so its cost does not follow the video's length.

    An MP4's index lists the frames in the order of decoding. Frames change places only within their group.
    """

    def __init__(self, video: OpenVideo) -> None:
        self._video = video
        self._entries = video.stream.index_entries
        self.count = len(self._entries)
        self._starts = [position for position, entry in enumerate(self._entries) if entry.is_keyframe]
        if not self._starts or self._starts[0] != 0:
            raise NotSeekableError
        self._group = -1
        self._load_group(0)

    def locate(self, index: int) -> SeekPoint:
        group = bisect_right(self._starts, index) - 1
        self._load_group(group)
        pts = self._ordered[index - self._starts[group]]
        if pts < self._keyframe_pts:
            return SeekPoint(self._earliest_keyframe_pts, pts)
        return SeekPoint(self._keyframe_pts, pts)

    def nearest_keyframe(self, index: int) -> int:
        group = _position_of_nearest(self._starts, index)
        self._load_group(group)
        return self._starts[group] + self._ordered.index(self._keyframe_pts)

    def _load_group(self, group: int) -> None:
        """Reads the times of one group's frames, and of the keyframes that they are decoded from."""
        if group == self._group:
            return
        times = self._times(group)
        # In an open group, the frames that show before the keyframe depend on the group before.
        is_open = min(times) < times[0]
        if is_open and group == 0:
            raise NotSeekableError
        self._earliest_keyframe_pts = self._times(group - 1)[0] if is_open else times[0]
        self._keyframe_pts = times[0]
        self._ordered = sorted(times)
        self._group = group

    def _times(self, group: int) -> list[int]:
        """Returns the presentation times of a group's frames in the order of decoding, so the keyframe's is first."""
        start = self._starts[group]
        end = self._starts[group + 1] if group + 1 < len(self._starts) else self.count
        container, stream = self._video.container, self._video.stream
        container.seek(self._entries[end - 1].timestamp, stream=stream)  # lands on this keyframe or an earlier one
        first, last = self._entries[start].pos, self._entries[end - 1].pos
        times: list[int] = []
        for packet in self._video.packets():
            if packet.pts is not None and (times or packet.pos == first):
                times.append(packet.pts)
            if packet.pos == last:
                break
        if len(set(times)) != end - start:
            raise NotSeekableError
        return times


Timeline = _Scanned | _Indexed
