"""Finds the time of a video's n-th frame, and the keyframe before it, without decoding.

The frame count in a header is often zero or wrong, so it is never used by itself.
"""

from array import array
from bisect import bisect_right
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from deploykit.core.limits import Limits
from deploykit.media.container import Opened
from deploykit.media.source import check_limit

# Here one packet is one frame and carries its presentation time.
_SEEKABLE_FORMATS = ("mov", "matroska")
_SEEKABLE_CODECS = ("h264", "hevc", "vp9", "av1", "mpeg4", "mjpeg", "prores")
_INDEXED_FROM_FRAMES = 2000


class Spot(NamedTuple):
    keyframe_pts: int
    pts: int


class NotSeekableError(Exception):
    """The frames cannot be told from the packets, so the video must be decoded from its start."""


class Timeline(Protocol):
    count: int

    def locate(self, index: int) -> Spot: ...


def read_timeline(video: Opened, limits: Limits) -> Timeline:
    """Raises NotSeekableError. The timeline may move the container's position whenever it is used."""
    layout, entries = video.container.format.name.split(",")[0], video.stream.index_entries
    check_limit(limits, "video_frames", len(entries))
    if layout not in _SEEKABLE_FORMATS or video.stream.codec_context.codec.canonical_name not in _SEEKABLE_CODECS:
        raise NotSeekableError
    # A fragmented MP4 lists only some of its frames, and an edit list hides some.
    lists_all = layout == "mov" and len(entries) == video.stream.frames >= _INDEXED_FROM_FRAMES
    if lists_all and all(entry.size and not entry.is_discard for entry in entries):
        return _Indexed(video)
    return _Scanned(video, limits)


def count_packets(video: Opened, limits: Limits) -> int:
    """A guess at the number of frames, for a video that is not seekable."""
    packets = (packet for packet in video.packets() if packet.size and not packet.is_discard)
    count = sum(1 for _ in islice(packets, int(min(limits.video_frames, 2**62)) + 1))
    check_limit(limits, "video_frames", count)
    return count


class _Scanned:
    """Reads every packet."""

    def __init__(self, video: Opened, limits: Limits) -> None:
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
                check_limit(limits, "video_frames", len(shown))
        self._frames, self._keyframes = np.unique(shown), sorted(keyframes)
        self.count = len(shown)
        if not keyframes or not 0 < self.count == len(self._frames) or self._keyframes[0] > self._frames[0]:
            raise NotSeekableError

    def locate(self, index: int) -> Spot:
        pts = int(self._frames[index])
        return Spot(self._keyframes[bisect_right(self._keyframes, pts) - 1], pts)


class _Indexed:
    """Reads only the groups of pictures that are asked for, so its cost does not follow the video's length.

    An MP4's index lists the frames in the order of decoding. Frames change places only within their group.
    """

    def __init__(self, video: Opened) -> None:
        self._video, self._entries = video, video.stream.index_entries
        self.count = len(self._entries)
        self._starts = [position for position, entry in enumerate(self._entries) if entry.is_keyframe]
        self._group, self._ordered, self._keyframes = -1, list[int](), (0, 0)
        if self._starts[:1] != [0]:
            raise NotSeekableError
        self.locate(0)

    def locate(self, index: int) -> Spot:
        group = bisect_right(self._starts, index) - 1
        if group != self._group:
            times = self._times(group)
            # In an open group, the frames that show before the keyframe lean on the group before.
            if (is_open := min(times) < times[0]) and not group:
                raise NotSeekableError
            self._keyframes = (self._times(group - 1)[0] if is_open else times[0], times[0])
            self._group, self._ordered = group, sorted(times)
        pts = self._ordered[index - self._starts[group]]
        return Spot(self._keyframes[pts >= self._keyframes[1]], pts)

    def _times(self, group: int) -> list[int]:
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
