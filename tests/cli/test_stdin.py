"""`predict -` and `--from-list -`, through real pipes."""

import io
import json
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from deploykit import InputError, Predictor
from tests.support import write_video


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@contextmanager
def predicting(bundle, *words):
    command = [sys.executable, "-m", "deploykit", "predict", "-b", bundle, "--device", "cpu", "--format", "jsonl"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    allow_ctrl_c = partial(signal.signal, signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with subprocess.Popen([*map(str, (*command, *words))], preexec_fn=allow_ctrl_c, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def send(process, data):
    process.stdin.write(data)
    process.stdin.flush()


@pytest.fixture(scope="module")
def predictor(float_bundle):
    with Predictor(float_bundle, device="cpu") as opened:
        yield opened


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.ts", {}),
        ("a.mkv", {}),
        ("a.h264", {}),
        ("a.y4m", {"codec": "rawvideo"}),
        ("a.mjpeg", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
    ],
)
def test_a_streams_whole_windows_are_those_of_its_file(predictor, tmp_path, name, settings):
    video = write_video(tmp_path / name, count=60, **settings)
    of_file = list(predictor.predict_timeline(video, 1))
    streamed = list(predictor.predict_timeline(Pipe(video.read_bytes()), 1))
    assert [(each.start, each.end) for each in streamed] == [(0, 1), (1, 2), (2, 2.4)]
    assert [(each.frames, each.predictions) for each in streamed[:2]] == [
        (each.frames, each.predictions) for each in of_file[:2]
    ]
    assert set(streamed[2].frames) <= set(range(50, 60))


def test_a_gap_in_a_stream_leaves_its_windows_out(predictor, tmp_path):
    video = write_video(tmp_path / "a.mkv", count=30, times=[*range(20), *range(80, 90)])
    results = list(predictor.predict_timeline(Pipe(video.read_bytes()), 1))
    assert [each.start for each in results] == [0, 3]
    assert max(results[0].frames) == 19
    assert min(results[1].frames) == 20


def test_a_longer_stream_takes_no_more_memory(predictor, tmp_path):
    piece, peaks = write_video(tmp_path / "a.ts", count=50).read_bytes(), []
    for times in (3, 3, 30):
        pipe = Pipe(piece * times)
        tracemalloc.start()
        assert sum(1 for _ in predictor.predict_timeline(pipe, 1)) >= 2 * times - 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize(("content", "cause"), [(b"", "is empty"), (b"words " * 999, "not a photo or video")])
def test_what_is_no_stream_is_named(predictor, content, cause):
    with pytest.raises(InputError, match=cause):
        list(predictor.predict_timeline(Pipe(content), 1))


def test_an_mp4_that_needs_seeking_says_so(predictor, tmp_path):
    video = write_video(tmp_path / "a.mp4", count=200, options={"qp": "0"})
    with pytest.raises(InputError, match="usually needs seeking"):
        list(predictor.predict_timeline(Pipe(video.read_bytes()), 1))


def test_a_window_is_printed_while_the_pipe_is_open_and_ctrl_c_ends_it(float_bundle, tmp_path):
    with predicting(float_bundle, "-", "--window", 1) as process:
        send(process, write_video(tmp_path / "a.ts", count=70).read_bytes())
        first, second = (json.loads(process.stdout.readline()) for _ in range(2))
        assert (first["input"], first["end"], second["end"]) == ("<stdin>", 1, 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert b"Traceback" not in process.stderr.read()


def test_a_piped_photo_gets_its_answer(float_bundle, predictor, photos):
    with predicting(float_bundle, "-") as process:
        printed, _ = process.communicate((photos / "00.jpg").read_bytes())
    assert json.loads(printed) == predictor.predict(photos / "00.jpg").to_dict() | {"input": "<stdin>"}


def test_each_listed_path_is_answered_as_it_arrives(float_bundle, photos):
    with predicting(float_bundle, "--from-list", "-") as process:
        send(process, f"\ufeff{photos / '00.jpg'}\r\n\r\n".encode())
        assert json.loads(process.stdout.readline())["predictions"]
        send(process, b"no such \xff.jpg\n")
        assert "No such file" in json.loads(process.stdout.readline())["error"]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


@pytest.mark.parametrize("flags", [[], ["--window", 1]])
def test_a_url_gets_an_error_that_shows_the_pipe(cli, float_bundle, flags):
    run = cli("predict", "rtsp://camera.invalid/stream", "-b", float_bundle, *flags)
    assert run.status == 1
    assert "| deploykit predict - --window 1" in run.out


def test_stdin_is_read_only_once(cli, float_bundle):
    assert "only once" in cli("predict", "-", "--from-list", "-", "-b", float_bundle).err


@pytest.mark.parametrize("words", [["--from-list", "-"], ["--from-list", "list.txt", "--output", "out"]])
def test_in_a_list_a_dash_is_a_file(cli, float_bundle, photos, monkeypatch, words):
    Path("-").write_bytes((photos / "00.jpg").read_bytes())
    Path("list.txt").write_text("-\n")
    with Path("list.txt").open() as listed:
        monkeypatch.setattr(sys, "stdin", listed)
        run = cli("predict", *words, "-b", float_bundle, "--device", "cpu", "--format", "jsonl")
    assert (run.status, json.loads(run.out or Path("out").read_text())["input"]) == (0, "-")
