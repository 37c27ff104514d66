"""`predict --every`: what it prints, and the video that it draws."""

import csv
import io
import json
import signal
from fractions import Fraction

import numpy as np
import pytest

from deploykit.common.tasks.drawing import colour_of
from tests.cli.test_stdin import predicting, send
from tests.shapes import scene
from tests.support import all_frames, need, pyav, remux, write_frames, write_video


@pytest.fixture
def video(tmp_path):
    """An empty scene, and then two with rectangles. Each lasts four frames."""
    scenes = [np.full((120, 200, 3), 128, np.uint8), scene(1)[0], scene(2)[0]]
    return write_frames(tmp_path / "in/clip.mp4", [pixels for pixels in scenes for _ in range(4)])


def test_draw_writes_every_frame_at_the_sources_rate_with_the_latest_boxes(cli, detector_bundle, video, tmp_path):
    run = cli("predict", video, "-b", detector_bundle, "--every", 4, "--draw", "out", "--format", "jsonl")
    results = list(map(json.loads, run.out.splitlines()))
    assert [result["frames"] for result in results] == [[0], [4], [8]]
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["clip.mp4"]
    content = (tmp_path / "out/clip.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with pyav().open(str(tmp_path / "out/clip.mp4")) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.format.name, stream.average_rate) == ("h264", "yuv420p", 25)
    frames = all_frames(tmp_path / "out/clip.mp4")
    assert len(frames) == 12
    assert np.abs(frames[3].astype(int) - 128).max() <= 2
    for number in (4, 7, 11):
        red = next(each for each in results[number // 4]["predictions"] if each["label"] == "red")
        x0, y0, x1, y1 = map(int, red["box"])
        edge = frames[number][y1 - 1 : y1 + 1, x0 + 5 : x1 - 5].mean(axis=1)
        assert np.abs(edge - colour_of(0)).max(axis=1).min() < 70
        assert frames[number][(y0 + y1) // 2, (x0 + x1) // 2] == pytest.approx((230, 20, 20), abs=8)


def test_a_drawn_video_is_upright_and_keeps_uneven_times(cli, segmenter_bundle, tmp_path):
    times = [0, 1, 5, 6, 20]
    source = write_video(tmp_path / "a.mp4", 5, times=times, size=(95, 63), matrix=(90, False), pix_fmt="yuv444p")
    assert cli("predict", source, "-b", segmenter_bundle, "--every", 1, "--draw", "o:ut", "--masks", "m").status == 0
    with pyav().open(str(tmp_path / "o:ut/a.mp4")) as container:
        frames = list(container.decode(video=0))
    assert [frame.pts * frame.time_base for frame in frames] == [Fraction(time, 25) for time in times]
    assert (frames[0].height, frames[0].width) == (96, 64)
    assert len(list((tmp_path / "m").iterdir())) == 5


def test_draw_replaces_only_its_own_video(cli, detector_bundle, video, tmp_path):
    command = ("predict", video, "-b", detector_bundle, "--every", 1, "--draw", "out")
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    drawn = tmp_path / "out/clip.mp4"
    edited = drawn.read_bytes().replace(b"mdat", b"MDAT")
    drawn.write_bytes(edited)
    assert "left alone" in cli(*command).err
    assert drawn.read_bytes() == edited
    assert "could be overwritten" in cli(*command[:-1], video.parent).err


def test_ctrl_c_on_a_silent_camera_keeps_the_video_and_reports(detector_bundle, tmp_path):
    data = remux(write_video(tmp_path / "a.mp4", count=50), tmp_path / "a.ts").read_bytes()
    with predicting(detector_bundle, "-", "--live", "--draw", tmp_path / "out") as process:
        send(process, data)
        assert json.loads(process.stdout.readline())["input"] == "<stdin>"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert b"frames were dropped" in process.stderr.read()
    assert all_frames(tmp_path / "out/stdin.mp4")


def test_csv_and_the_table_name_each_frame_and_track(cli, detector_bundle, video):
    need("trackers", "track")
    command = ("predict", video, "-b", detector_bundle, "--track", "--skip-still", "--classes", "green")
    rows = list(csv.DictReader(io.StringIO(cli(*command, "--format", "csv").out)))
    picked = [[row[key] for key in ("frame", "start", "label", "track", "reused")] for row in rows[3:6]]
    assert picked == [
        ["3", "0.12", "", "", "True"],
        ["4", "0.16", "green", "1", "False"],
        ["5", "0.2", "green", "1", "True"],
    ]
    table = cli(*command).out
    assert "clip.mp4, frame 5 at 0.20 s, reused\n" in table
    assert ", track 1\n" in table


def test_without_every_the_flag_is_named_and_with_it_other_samplings_are_refused(cli, detector_bundle, video):
    command = ("predict", video, "-b", detector_bundle)
    assert "Only 8 of a video's 12 frames are answered; for each of them, add --every 1." in cli(*command).err
    for flags in (("--window", 1), ("--keyframes",), ("--output", "a.jsonl")):
        run = cli(*command, "--every", 1, *flags)
        assert (run.status, run.out) == (2, "")


def test_a_bad_video_costs_only_itself(cli, detector_bundle, video):
    run = cli("predict", "missing.mp4", video, "-b", detector_bundle, "--every", 12, "--format", "jsonl")
    assert run.status == 1
    assert ["error" in json.loads(line) for line in run.out.splitlines()] == [True, False]
