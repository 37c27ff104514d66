"""Each row of the table of formats, and files with small flaws."""

import shutil
import struct

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from deploykit import InputError, Limits
from deploykit.common.core.filetypes import VIDEO_FORMATS, video_format
from deploykit.common.core.sampling import Sampling
from deploykit.common.datasets.folders import walk
from deploykit.runtime.media.container import open_video
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.video import Video
from tests.support import PREPROCESSING, SPEC, all_frames, encoded, leaves, photo, write_video

# For each demuxer: FFmpeg's muxer and a codec that it holds.
WRITERS = {
    "mov": ("mp4", "libx264"),
    "matroska": ("matroska", "libx264"),
    "avi": ("avi", "mpeg4"),
    "mpeg": ("mpeg", "mpeg2video"),
    "mpegts": ("mpegts", "libx264"),
    "flv": ("flv", "flv"),
    "asf": ("asf", "wmv2"),
    "ogg": ("ogg", "libvpx"),
    "ivf": ("ivf", "libvpx"),
    "yuv4mpegpipe": ("yuv4mpegpipe", "rawvideo"),
    "h264": ("h264", "libx264"),
    "hevc": ("hevc", "libx265"),
    "mpegvideo": ("mpeg2video", "mpeg2video"),
    "m4v": ("m4v", "mpeg4"),
    "mjpeg": ("mjpeg", "mjpeg"),
}


def read(source, spec=SPEC, **settings):
    return CpuFrontEnd(spec, PREPROCESSING.model_copy(update=settings), Sampling()).read(source)[:2]


def pixels(source, **settings):
    return CpuFrontEnd(SPEC, PREPROCESSING.model_copy(update=settings), Sampling()).still(source, None).rgb


@pytest.mark.parametrize("format", VIDEO_FORMATS, ids=lambda format: format.name)
def test_each_video_format_is_found_in_a_folder_and_sampled_with_or_without_its_suffix(tmp_path, format):
    muxer, codec = WRITERS[format.name]
    with av.open(str(tmp_path / "bare"), "w", format=muxer) as container:
        stream = container.add_stream(
            codec, 25, width=64, height=64, pix_fmt="yuvj420p" if codec == "mjpeg" else "yuv420p"
        )
        for scene in leaves(24, spec=SPEC.model_copy(update={"height": 64, "width": 64})):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene, "rgb24")))
        container.mux(stream.encode())
    for suffix in format.suffixes.split():
        shutil.copy(tmp_path / "bare", tmp_path / f"a{suffix}")
    assert video_format((tmp_path / "bare").read_bytes()[:600]) == format.name
    assert list(walk(tmp_path)) == sorted(tmp_path.iterdir())
    assert read(tmp_path / "bare")[1] == (1, 4, 7, 10, 13, 16, 19, 22)


def test_a_photo_with_pictures_appended_is_still_a_photo():
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "a phone"
    small = photo().resize((60, 40))
    with_thumbnail = encoded(photo(), "JPEG") + encoded(small, "JPEG")
    with_its_original = encoded(small, "JPEG", exif=exif) + encoded(small, "JPEG")
    several_views = encoded(small, "MPO", save_all=True, append_images=[small, small])
    for data in (with_thumbnail, with_its_original, several_views):
        assert read(data)[1] is None


def test_a_folder_says_which_kinds_of_file_it_skipped(tmp_path, caplog):
    (tmp_path / "a.dng").write_text("raw")
    (tmp_path / "script.ts").write_text("let a = 1")
    with caplog.at_level("INFO"):
        assert list(walk(tmp_path)) == []
    assert "(.dng, .ts)" in caplog.text


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"mode": "L"}, {"mode": "CMYK"}], ids=str)
@pytest.mark.parametrize("lost_bytes", [1, 2])
def test_a_jpeg_without_its_end_marker_gives_the_same_pixels_with_a_notice(tmp_path, caplog, options, lost_bytes):
    data = encoded(photo().convert(options.get("mode", "RGB")), "JPEG", **options)
    (tmp_path / "open.jpg").write_bytes(data[:-lost_bytes])
    assert np.array_equal(pixels(tmp_path / "open.jpg"), pixels(data))
    assert "open.jpg lacks its end marker" in caplog.text


def test_a_jpeg_that_was_cut_and_given_an_end_marker_is_still_truncated():
    with pytest.raises(InputError, match="is truncated"):
        read(encoded(photo(), "JPEG")[:9000] + b"\xff\xd9")


@pytest.mark.parametrize("side", [200, 16000])
def test_a_jpeg_whose_header_promises_more_than_it_holds_is_truncated(side):
    data = bytearray(encoded(leaves(1)[0], "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    with pytest.raises(InputError, match="is truncated"):
        read(bytes(data))


def ruin_packets(path, which):
    with av.open(str(path)) as container:
        places = [packet.pos for packet in container.demux(video=0) if packet.size]
    data = bytearray(path.read_bytes())
    for place in places[which]:
        data[place : place + 4] = b"\x7f\xff\xff\xff"  # the length of its first unit
    path.write_bytes(data)


def test_a_video_with_one_bad_packet_gets_an_answer_and_one_notice(tmp_path, caplog):
    path = write_video(tmp_path / "a.mp4", options={"g": "10", "bf": "0"})
    whole = all_frames(path)
    ruin_packets(path, slice(2, 3))
    frames, indices = Video(path, Limits(), lambda picture: picture.rgb).sample(Sampling().indices)
    assert np.array_equal(frames[-1], whole[indices[-1]])
    assert caplog.text.count("a.mp4 has damaged packets (1)") == 1
    assert len(list(Video(path, Limits(), lambda picture: picture.rgb).windows(1, Sampling().indices))) == 3


def test_a_video_of_mostly_bad_packets_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", options={"g": "10", "bf": "0"})
    ruin_packets(path, slice(1, 50))
    with pytest.raises(InputError, match="is damaged: 49 of its 60 packets"):
        read(path)


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("height", [1080, 1090])
def test_interlaced_video_of_any_height_keeps_its_colours(tmp_path, height):
    with av.open(str(tmp_path / "a.mpg"), "w") as container:
        stream = container.add_stream("mpeg2video", 25, {"flags": "+ildct+ilme"}, width=1920, height=height)
        frame = av.VideoFrame.from_ndarray(np.full((height, 1920, 3), (200, 90, 60), np.uint8), "rgb24")
        container.mux([*stream.encode(frame), *stream.encode()])
    (row,), _ = read(tmp_path / "a.mpg")
    assert np.abs(row - np.array([200, 90, 60])).max() <= 3


def test_tags_that_are_not_utf8_do_not_stop_a_video(tmp_path):
    data = write_video(tmp_path / "a.mp4").read_bytes()
    assert len(read(data.replace(b"Lavf", b"L\xe9\xfff"))[0]) == 8


def test_hdr_is_converted_up_to_reference_white_and_clipped_above_it(tmp_path):
    nits = np.array([50, 203, 400, 1000])
    power = (nits / 1e4) ** (2610 / 16384)  # the curve of SMPTE ST 2084
    codes = 64 + 876 * ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    frame = av.VideoFrame(64, 64, "yuv444p10le")
    for plane, values in zip(frame.planes, (np.repeat(codes, 16).round(), 512, 512), strict=True):
        np.frombuffer(plane, np.uint16).reshape(64, -1)[:, :64] = values
    frame.color_trc, frame.color_primaries, frame.colorspace, frame.color_range = 16, 9, 9, 1
    with open_video(write_video(tmp_path / "a.mp4", count=1), Limits()) as video:
        levels = video.as_shown(frame).picture().rgb[0, 8::16, 0]
    assert levels == pytest.approx([255 * (50 / 203) ** (1 / 2.4), 255, 255, 255], abs=3)


@pytest.mark.parametrize("mode", ["F", "I"])
def test_deep_grey_that_holds_0_to_255_gives_pillows_pixels(mode):
    deep = photo().convert("L").convert(mode)
    for source in (encoded(deep, "TIFF"), deep):
        assert np.array_equal(pixels(source), deep.convert("RGB"))


@pytest.mark.parametrize("values", [[0, 4095], [-1, 1], [-1000, 200]], ids=str)
def test_floats_of_an_unknown_range_are_refused_with_their_range(values):
    with pytest.raises(InputError, match=f"holds values from {values[0]} to {values[1]}"):
        read(encoded(np.array([values], np.float32), "TIFF"))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_floats_that_are_not_finite_are_refused(value):
    with pytest.raises(InputError, match="holds NaN or infinity"):
        read(encoded(np.array([[0, 0.5, value]], np.float32), "TIFF"))


@pytest.mark.parametrize("values", [[0, 65536], [0, 500_000], [-1000, 3000], [-1, 200]], ids=str)
def test_32_bit_integers_of_an_unknown_range_are_refused_with_their_range(values):
    with pytest.raises(InputError, match=f"holds values from {values[0]} to {values[1]}"):
        read(encoded(np.array([values], np.int32), "TIFF"))


def test_32_bit_integers_that_hold_16_bits_are_scaled():
    data = encoded(np.array([[0, 257 * 100, 65535]], np.int32), "TIFF")
    assert pixels(data)[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.parametrize(("alpha", "ground"), [("white", 255), ("black", 0), ("drop", 40)])
def test_what_shows_behind_transparent_parts_is_a_setting(caplog, alpha, ground):
    shape = np.array([[[255, 255, 255, 255], [40, 40, 40, 0]]], np.uint8)
    for source in (encoded(shape, "PNG"), Image.fromarray(shape), shape):
        assert pixels(source, alpha=alpha)[0, :, 0].tolist() == [255, ground]
    assert ("is blank on a white ground" in caplog.text) == (alpha == "white")


def test_a_folder_of_frames_is_one_clip_in_the_order_of_its_numbers(tmp_path):
    frames, clips = leaves(12), SPEC.model_copy(update={"frames": 8})
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"frame{number}.png")
    rows, indices = read(tmp_path, clips)
    assert list(walk(tmp_path, clips=True)) == [tmp_path]
    assert len(list(walk(tmp_path))) == 12
    assert np.array_equal(rows, read(frames, clips)[0])
    assert len(indices) == 8

    (tmp_path / "frame0.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"has the frame frame0\.png, which is empty"):
        read(tmp_path, clips)
    (tmp_path / "cat.png").touch()
    assert len(list(walk(tmp_path, clips=True))) == 13
