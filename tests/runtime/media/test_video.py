"""Which frames are decoded. The reference is a full decode from the start."""

import struct
import wave

import av
import numpy as np
import pytest

from deploykit import Limits
from deploykit.common.core.sampling import Sampling
from deploykit.runtime.media import timeline, video
from deploykit.runtime.media.source import MediaError
from tests.support import all_frames, remux, write_video

OPEN_GOP = {"options": {"x264-params": "keyint=10:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}}
HEVC = {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none"}}
UNEVEN = {"options": {"g": "9"}, "times": [100 + i + i * i // 20 for i in range(60)]}
SEEKABLE = {
    "b-frames.mp4": {"options": {"g": "12", "bf": "3"}},
    "open-gop.mp4": OPEN_GOP,
    "open-gop.mkv": OPEN_GOP,
    "late-and-uneven.mkv": UNEVEN,
    "late-and-uneven.mp4": UNEVEN,
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "15"}},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "16", "preset": "12"}},
    "mpeg4.mov": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "hevc.mov": HEVC,
    "ten-bits.mp4": {**HEVC, "pix_fmt": "yuv420p10le"},
}
IN_ORDER = {
    "a.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "a.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "a.ts": {"options": {"bf": "2"}},
}


def opened(path, **limits):
    return video.Video(path, Limits(**limits), lambda picture: picture.rgb)


def read(path, segments=8, **limits):
    return opened(path, **limits).sample(Sampling(segments=segments).indices)


def assert_matches_a_full_decode(path):
    everything = all_frames(path)
    dense = Sampling(segments=1, frames_per_segment=6, stride=3, clips=3)
    for sampling in (Sampling(segments=3), Sampling(), Sampling(segments=60), dense):
        frames, indices = opened(path).sample(sampling.indices)
        assert indices == sampling.indices(len(everything))
        assert np.array_equal(frames, [everything[index] for index in indices])
    windows = list(opened(path).windows(0.3, Sampling(segments=2).indices))
    assert len(windows) > 1
    for _, frames, indices in windows:
        assert np.array_equal(frames, [everything[index] for index in indices])


@pytest.fixture(params=["scanned", "indexed"])
def only_seeking(request, monkeypatch):
    monkeypatch.setattr(video, "InOrder", lambda *_: pytest.fail("decoded from the start"))
    if request.param == "indexed":
        monkeypatch.setattr(timeline, "_INDEXED_FROM_FRAMES", 1)


@pytest.mark.usefixtures("only_seeking")
@pytest.mark.parametrize("name", SEEKABLE)
def test_seeking_alone_gives_the_frames_of_a_full_decode(tmp_path, name):
    assert_matches_a_full_decode(write_video(tmp_path / name, **SEEKABLE[name]))


@pytest.mark.usefixtures("only_seeking")
def test_an_edit_list_hides_frames_and_fragments_hide_none(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", **SEEKABLE["b-frames.mp4"])
    trimmed = remux(whole, tmp_path / "trimmed.mp4", shift=-7)
    assert len(all_frames(trimmed)) == 53
    assert_matches_a_full_decode(trimmed)
    assert_matches_a_full_decode(remux(whole, tmp_path / "fragments.mp4", movflags="frag_keyframe+empty_moov"))


@pytest.mark.parametrize("name", IN_ORDER)
def test_containers_without_reliable_times_are_decoded_in_order(tmp_path, name):
    assert_matches_a_full_decode(write_video(tmp_path / name, **IN_ORDER[name]))


def test_a_long_mp4_is_sampled_without_reading_all_of_it(tmp_path, monkeypatch):
    path = write_video(tmp_path / "long.mp4", count=2000, size=(16, 16), options={"g": "20", "preset": "ultrafast"})
    monkeypatch.setattr(timeline, "_Scanned", lambda *_: pytest.fail("read every packet"))
    (frames, indices), everything = read(path), all_frames(path)
    assert np.array_equal(frames, [everything[index] for index in indices])


@pytest.mark.parametrize("claimed", [0, 7, 5000])
def test_frames_are_counted_and_the_header_is_not_trusted(tmp_path, claimed):
    data = bytearray(write_video(tmp_path / "a.avi", codec="mpeg4").read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, claimed)
    struct.pack_into("<I", data, data.index(b"strh") + 40, claimed)
    assert read(bytes(data), segments=2)[1] == (15, 45)


@pytest.mark.parametrize("name", ["a.mp4", *IN_ORDER])
def test_windows_follow_each_other_to_the_end(tmp_path, name):
    path = write_video(tmp_path / name, **IN_ORDER.get(name, {}))
    windows = [(span, indices) for span, _, indices in opened(path).windows(1, Sampling(segments=1).indices)]
    assert windows == [((0, 1), (12,)), ((1, 2), (37,)), ((2, 2.4), (55,))]


def test_windows_follow_the_clock_and_not_the_frame_count(tmp_path):
    path = write_video(tmp_path / "a.mp4", count=6, times=[50, 51, 52, 53, 130, 131])
    windows = [(span.start, indices) for span, _, indices in opened(path).windows(1, range)]
    assert windows == [(0, (0, 1, 2, 3)), (3, (4, 5))]


@pytest.mark.parametrize("name", ["a.mp4", "streaming.mp4", "fragments.mp4", "a.mkv", "a.webm", *IN_ORDER])
def test_a_truncated_video_says_so(tmp_path, name):
    flags = {"streaming.mp4": "faststart", "fragments.mp4": "frag_keyframe+empty_moov"}
    path = write_video(tmp_path / name, **(SEEKABLE["vp9.webm"] if name == "a.webm" else IN_ORDER.get(name, {})))
    data = (remux(path, tmp_path / "b.mp4", movflags=flags[name]) if name in flags else path).read_bytes()
    assert len(read(data)[0]) == 8
    with pytest.raises(MediaError, match="is truncated"):
        read(data[: len(data) * 2 // 3 + 1])


def test_audio_is_named_as_such(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000))
    with av.open(tmp_path / "a.wav") as source, av.open(tmp_path / "a.mp4", "w") as target:
        stream = target.add_stream("aac", rate=8000)
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))
    for name in ("a.wav", "a.mp4"):
        with pytest.raises(MediaError, match="audio only"):
            read(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts")
    (tmp_path / "list.m3u8").write_text(text)
    assert len(all_frames("list.m3u8")) == 60  # as FFmpeg does when left to itself
    with pytest.raises(MediaError, match="not a photo or video"):
        read("list.m3u8")


def test_a_name_is_never_taken_for_a_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts")
    with pytest.raises(FileNotFoundError):
        read("concat:other.ts|other.ts")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("limit", ["frame_pixels", "video_seconds", "video_frames"])
def test_a_video_over_a_limit_is_refused_by_the_limits_name(tmp_path, name, limit):
    with pytest.raises(MediaError, match=f"over the limit of 2; raise DEPLOYKIT_MAX_{limit.upper()}"):
        read(write_video(tmp_path / name), **{limit: 2})


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_frames_that_ffmpeg_may_not_allocate_are_still_refused_for_their_size(tmp_path, name):
    path = write_video(tmp_path / name, count=2, size=(1920, 1080), options={"preset": "ultrafast"})
    with pytest.raises(MediaError, match="DEPLOYKIT_MAX_FRAME_PIXELS"):
        read(path, frame_pixels=1000)
