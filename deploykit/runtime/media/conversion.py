"""Turns a video's decoded frames into upright RGB pictures."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter

from deploykit.common.core.inputs import Pixels
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.runtime.media.colour_standards import HDR_TRANSFERS
from deploykit.runtime.media.image import Turn, turned
from deploykit.runtime.media.resize import Picture, reduction

_REDUCING = Interpolation.AREA | Interpolation.FULL_CHR_H_INT


class _Reformatters(threading.local):
    """Setting one up takes longer than converting a frame, and two threads cannot share one."""

    def __init__(self) -> None:
        self.for_pictures = VideoReformatter()
        self.for_thumbnails = VideoReformatter()


_reformatters = _Reformatters()


@dataclass(frozen=True)
class Decoded:
    """A frame whose colours are not yet converted. It outlives its video, and any thread may convert it."""

    frame: av.VideoFrame
    shown_width: int
    turn: Turn

    def picture(self, reduce_for: Preprocessing | None = None) -> Picture:
        """Returns the frame as a player shows it, by the stream's own colour matrix and range."""
        rgb = np.asarray(self._as_rgb(self._convertible(), reduce_for).to_ndarray(), np.uint8)
        height, width = self.frame.height, self.shown_width
        if self.turn.swap:
            height, width = width, height
        return Picture(turned(rgb, self.turn), height, width)

    def thumbnail(self, cell: float) -> Pixels:
        """Returns the mean Y, U and V of each square of `cell` pixels a side."""
        size: dict[str, Any] = {name: max(1, round(getattr(self.frame, name) / cell)) for name in ("height", "width")}
        shrink = _reformatters.for_thumbnails.reformat
        small = shrink(self._convertible(), format="yuv444p", interpolation=Interpolation.AREA, threads=1, **size)
        return np.array(small.to_ndarray(), np.uint8)

    def _convertible(self) -> av.VideoFrame:
        frame = self.frame
        return _as_progressive(frame) if frame.interlaced_frame and frame.height % 4 != 0 else frame

    @staticmethod
    def _as_rgb(frame: av.VideoFrame, reduce_for: Preprocessing | None) -> av.VideoFrame:
        options: dict[str, Any] = {"format": "rgb24", "threads": 1}
        divisor = int(reduction(frame.height, frame.width, reduce_for))
        if divisor > 1:
            # Scaled while still YUV, so that fewer pixels have their colours converted.
            options.update(width=frame.width // divisor, height=frame.height // divisor, interpolation=_REDUCING)
        if frame.color_trc not in HDR_TRANSFERS:
            return _reformatters.for_pictures.reformat(frame, **options)
        lock, mapper = _hdr_converter(frame.height, frame.width, divisor, frame.format.name, frame.color_trc)
        with lock:
            return mapper.reformat(
                frame, dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709, **options
            )


def _as_progressive(frame: av.VideoFrame) -> av.VideoFrame:
    """Copies the pixels of an interlaced frame into one that is not marked as interlaced.

    FFmpeg 9 converts each field apart, and refuses fields whose colour planes differ in height.
    """
    copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
    for source, target in zip(frame.planes, copy.planes, strict=True):
        rows = _rows_of(source)
        copied_rows = _rows_of(target)
        row_bytes = min(rows.shape[1], copied_rows.shape[1])
        copied_rows[:, :row_bytes] = rows[:, :row_bytes]
    for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(copy, name, getattr(frame, name))
    return copy


def _rows_of(plane: Any) -> Pixels:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)


@lru_cache(maxsize=4)
def _hdr_converter(*kind_of_frame: object) -> tuple[threading.Lock, VideoReformatter]:
    """Returns the converter that HDR videos of one kind share, because FFmpeg takes seconds to build its table."""
    return threading.Lock(), VideoReformatter()
