"""Streams that are joined late, that change on the way, or that have a bad packet."""

import io
from fractions import Fraction

import av
import pytest

from deploykit import Limits
from deploykit.runtime.media.live import live_windows
from deploykit.runtime.media.source import MediaError
from deploykit.runtime.media.video import Video
from tests.support import PREPROCESSING, write_video

WIDE_PIXELS = {"sample_aspect_ratio": Fraction(2), "options": {"g": "40", "sc_threshold": "0"}}


def size(picture):
    return picture.size


def streamed(data, limits=None):
    windows = live_windows(io.BytesIO(data), 0.4, range, size, PREPROCESSING, limits or Limits())
    return [each for _, sizes, _ in windows for each in sizes]


def from_file(data, limits=None):
    return Video(data, limits or Limits(), size).sample(range)[0]


def test_a_stream_that_is_joined_between_keyframes_keeps_its_pixel_shape_and_is_not_damaged(tmp_path, caplog):
    whole = write_video(tmp_path / "a.ts", 80, **WIDE_PIXELS).read_bytes()
    assert streamed(whole[188 * 20 :]) == [(64, 192)] * 40
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("read", [streamed, from_file])
def test_each_frame_has_its_own_size_and_pixel_shape(tmp_path, read):
    wide = write_video(tmp_path / "a.ts", 20, **WIDE_PIXELS).read_bytes()
    square = write_video(tmp_path / "b.ts", 20, size=(128, 96)).read_bytes()
    assert read(wide + square) == [(64, 192)] * 20 + [(96, 128)] * 20


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_frames_that_grow_past_the_limit_are_not_passed_over_as_damage(tmp_path, codec):
    small = write_video(tmp_path / "a.ts", 20, codec).read_bytes()
    large = write_video(tmp_path / "b.ts", 2, codec, size=(1440, 800)).read_bytes()
    for read in (streamed, from_file):
        with pytest.raises(MediaError, match="DEPLOYKIT_MAX_FRAME_PIXELS"):
            read(small + large, Limits(frame_pixels=10_000))


def test_wide_pixels_count_against_the_limit(tmp_path):
    with pytest.raises(MediaError, match="has 12,288 pixels, over the limit"):
        from_file(write_video(tmp_path / "a.mp4", 2, **WIDE_PIXELS), Limits(frame_pixels=10_000))


@pytest.mark.parametrize("codec", ["msmpeg4", "msmpeg4v2", "wmv1", "wmv2", "flv", "mpeg4"])
def test_one_bad_packet_is_passed_over(tmp_path, codec):
    whole = write_video(tmp_path / "a.avi", 25, codec, gop_size=5).read_bytes()
    with av.open(io.BytesIO(whole)) as container:
        packet = list(container.demux(video=0))[7]
    damaged = whole[: packet.pos] + b"\xff" * packet.size + whole[packet.pos + packet.size :]
    assert len(from_file(damaged)) >= 24
