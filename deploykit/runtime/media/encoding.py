"""Writes an MP4 that browsers play: H.264 in 4:2:0, with its index in front."""

from fractions import Fraction
from pathlib import Path

import av
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from deploykit.common.core.inputs import Pixels

_TICK = Fraction(1, 90_000)
_ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "25"}  # a slower preset would take longer than a small network


class VideoWriter:
    """Each frame keeps its own time, and is scaled to the first one's size. Close it to finish the file."""

    def __init__(self, path: Path, height: int, width: int, rate: float) -> None:
        # An absolute path, since FFmpeg takes what stands before a colon for a protocol.
        self._container = av.open(str(path.absolute()), "w", "mp4", options={"movflags": "faststart"})
        self._stream = self._container.add_stream("libx264", Fraction(rate).limit_denominator(1001), _ENCODER_OPTIONS)
        codec = self._stream.codec_context
        codec.height, codec.width = height + height % 2, width + width % 2  # as 4:2:0 needs
        codec.time_base, codec.colorspace, codec.color_range = _TICK, Colorspace.ITU601, ColorRange.MPEG
        self._reformatter = VideoReformatter()
        self._duration = max(1, round(1 / (rate * _TICK)))
        self._last_tick = -1

    def write(self, rgb: Pixels, start: float) -> None:
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(rgb, "rgb24"),
            self._stream.width,
            self._stream.height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU601,
            dst_color_range=ColorRange.MPEG,
            interpolation=Interpolation.AREA,  # for the colour planes, in half the time of the default
            threads=1,
        )
        self._last_tick = max(self._last_tick + 1, round(start / _TICK))
        frame.pts, frame.time_base, frame.duration = self._last_tick, _TICK, self._duration
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())
