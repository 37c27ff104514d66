"""`predict_frames`: every frame, tracking, still frames and live cameras."""

import io
import logging
import os
import re
import threading
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from deploykit import InputError, Predictor, UsageError
from deploykit.common.core.geometry import ious
from deploykit.runtime.inference import stills
from tests.shapes import scene
from tests.support import all_frames, encoded, need, run_python, write_frames, write_video

RED, GREEN = (230, 20, 20), (20, 230, 20)


def frame_with(*squares):
    pixels = np.full((96, 128, 3), 128, np.uint8)
    for left, top, side, colour in squares:
        pixels[top : top + side, left : left + side] = colour
    return pixels


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@pytest.fixture(scope="module")
def classifier(float_bundle):
    with Predictor(float_bundle, device="cpu") as opened:
        yield opened


@pytest.fixture(scope="module")
def detector(detector_bundle):
    with Predictor(detector_bundle, device="cpu", precision="float32") as opened:
        yield opened


@pytest.mark.parametrize(("name", "every", "piped"), [("a.mp4", 1, False), ("a.avi", 7, False), ("a.ts", 3, True)])
def test_each_frame_is_answered_as_its_picture_would_be(classifier, tmp_path, name, every, piped):
    video = write_video(tmp_path / name, count=40)
    results = list(classifier.predict_frames(Pipe(video.read_bytes()) if piped else video, every))
    assert [result.frames for result in results] == [(index,) for index in range(0, 40, every)]
    assert [result.start for result in results] == pytest.approx([index / 25 for index in range(0, 40, every)])
    for result, pixels in zip(results, all_frames(video)[::every], strict=True):
        expected = classifier.predict(pixels).predictions
        assert [each.score for each in result.predictions] == pytest.approx([each.score for each in expected], abs=1e-5)
    assert list(results[1].to_dict()) == ["input", "start", "predictions", "frames"]


def test_a_named_pipe_is_a_stream_and_a_photo_has_one_result(classifier, photos, tmp_path):
    data = write_video(tmp_path / "a.ts", count=10).read_bytes()
    os.mkfifo(tmp_path / "camera")
    threading.Thread(target=(tmp_path / "camera").write_bytes, args=(data,)).start()
    assert len(list(classifier.predict_frames(tmp_path / "camera"))) == 10
    assert list(classifier.predict_frames(photos / "00.jpg")) == [classifier.predict(photos / "00.jpg")]


def test_wrong_arguments_and_bad_files_name_their_cause(classifier, tmp_path):
    video = write_video(tmp_path / "a.mp4", count=10)
    for arguments, message in [({"every": 0}, "from 1 up"), ({"track": True}, "follows boxes")]:
        with pytest.raises(UsageError, match=message):
            classifier.predict_frames(video, **arguments)
    with pytest.raises(UsageError, match="predict_many"):
        classifier.predict_frames(np.zeros((3, 8, 8, 3), np.uint8))
    with pytest.raises(InputError, match="is a photo"):
        list(classifier.predict_frames(Pipe(encoded(Image.new("RGB", (40, 40)), "PNG"))))
    for data, message in [(video.read_bytes()[:-200], "cut short|truncated"), (b"words" * 50, "not a photo or video")]:
        with pytest.raises(InputError, match=message):
            list(classifier.predict_frames(data))


def test_memory_does_not_grow_with_the_video(segmenter_bundle, tmp_path):
    peaks = []
    with Predictor(segmenter_bundle, device="cpu") as predictor:
        for count in (60, 600):
            video = write_frames(tmp_path / f"{count}.mp4", [scene(0)[0]] * count)
            tracemalloc.start()
            assert all(result.mask.shape == (120, 200) for result in predictor.predict_frames(video))
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100 * 120 * 200  # far less than the masks of the other 540 frames


def test_a_detector_says_once_how_few_frames_it_sampled(detector_bundle, tmp_path, caplog):
    video = write_video(tmp_path / "a.mp4", count=30)
    with Predictor(detector_bundle, device="cpu") as predictor:
        list(predictor.predict_frames(video))
        assert not caplog.messages
        list(predictor.predict_many([video, video]))
    assert caplog.messages == ["Only 8 of a video's 30 frames are answered; for each of them, call predict_frames."]


def test_an_object_keeps_its_track_from_its_first_frame_and_through_a_gap(detector, tmp_path):
    need("trackers", "track")
    red = [[] if index in (10, 11) else [(4 + index, 10, 30, RED)] for index in range(30)]
    green = [[(90, 60, 30, GREEN)] if 5 <= index < 20 else [] for index in range(30)]
    late = [frame_with()] * 40 + [frame_with((4, 10, 30, RED))]
    video = write_frames(tmp_path / "a.mp4", [frame_with(*a, *b) for a, b in zip(red, green, strict=True)] + late)
    tracked = list(detector.predict_frames(video, track=True))
    assert {(each.label, each.track) for result in tracked[:30] for each in result.predictions} == {
        ("red", 1),
        ("green", 2),
    }
    assert tracked[-1].predictions[0].to_dict()["track"] == 3  # after over a second, it is another object
    untracked = [tuple(replace(each, track=None) for each in result.predictions) for result in tracked]
    assert untracked == [result.predictions for result in detector.predict_frames(video)]


def test_a_track_lasts_when_the_answered_frames_are_seconds_apart(detector, tmp_path):
    need("trackers", "track")
    video = write_frames(tmp_path / "a.mp4", [frame_with((4, 10, 30, RED))] * 130)
    assert [result.predictions[0].track for result in detector.predict_frames(video, 60, track=True)] == [1, 1, 1]


def test_still_frames_are_reused_for_under_a_second_and_a_slow_small_object_is_followed(detector, tmp_path, caplog):
    frames = [frame_with()] * 60 + [frame_with((20 + index // 8, 40, 12, RED)) for index in range(160)]
    video = write_frames(tmp_path / "a.mp4", frames)
    with caplog.at_level(logging.INFO):
        skipping = list(detector.predict_frames(video, skip_still=True))
    answered = [result.start for result in skipping if not result.reused]
    assert len(answered) < len(frames) / 4
    assert np.diff(answered).max() <= 1.001
    assert skipping[1].to_dict()["reused"] is True
    for result, full in zip(skipping[60:], list(detector.predict_frames(video))[60:], strict=True):
        assert result.predictions[0].frame == full.frames[0]
        assert ious(np.array([result.predictions[0].box]), np.array([full.predictions[0].box])) > 0.5
    assert re.search(rf"{220 - len(answered)} of 220 frames .* of (\d+) more .*, \1 had the same", caplog.text)


def test_failed_checks_make_skipping_more_careful(detector, tmp_path, monkeypatch):
    """The planted fault is a tolerance under which nothing ever counts as a change."""
    monkeypatch.setattr(stills, "_TOLERANCE", 200)
    frames = [frame_with((10 + 30 * (index // 9 % 3), 30, 24, RED)) for index in range(750)]
    video = write_frames(tmp_path / "a.mp4", frames)
    pairs = zip(detector.predict_frames(video, skip_still=True), detector.predict_frames(video), strict=True)
    is_wrong = [abs(ours.predictions[0].box[0] - full.predictions[0].box[0]) > 5 for ours, full in pairs]
    assert sum(is_wrong[:50]) > 10
    assert np.mean(is_wrong[250:]) < np.mean(is_wrong[:50]) / 4


def test_live_drops_what_a_slow_caller_has_no_time_for_and_counts_it(classifier, tmp_path, caplog):
    data, numbers = write_video(tmp_path / "a.ts", count=100).read_bytes(), []
    with caplog.at_level(logging.INFO):
        for result in classifier.predict_frames(Pipe(data), live=True):
            numbers += result.frames
            time.sleep(0.3)
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == 99
    assert len(numbers) < 50
    assert f"{100 - len(numbers)} frames were dropped" in caplog.text


@pytest.mark.parametrize("live", [False, True])
def test_leaving_early_ends_the_threads(classifier, tmp_path, live):
    results = classifier.predict_frames(write_video(tmp_path / "a.mp4", count=200), live=live)
    next(results)
    readers = [each for each in threading.enumerate() if each.name in ("deploykit-inputs", "deploykit-camera")]
    results.close()
    for thread in readers:
        thread.join(60)
    assert readers
    assert not any(thread.is_alive() for thread in readers)


def test_classes_leaves_the_others_out(detector_bundle, segmenter_bundle, float_bundle, classifier, photos):
    pixels, _, mask = scene(0)
    with Predictor(detector_bundle, classes="Green") as predictor:
        assert [each.label for each in predictor.predict(pixels).predictions] == ["green"]
    with Predictor(segmenter_bundle, classes=["red", 2]) as predictor:
        assert np.mean(predictor.predict(pixels).mask == np.where(mask, mask, 255)) > 0.95
    worst = classifier.predict(photos / "00.jpg", topk=10).predictions[-2:]
    with Predictor(float_bundle, device="cpu", classes=[each.index for each in worst]) as predictor:
        assert predictor.predict(photos / "00.jpg", topk=1).predictions == worst[:1]
    with pytest.raises(UsageError, match="blue"):
        Predictor(detector_bundle, classes="red,blue")


def test_the_example_counts_what_crosses_the_line(detector_bundle, tmp_path):
    need("trackers", "track")
    crossing = [frame_with((10, 2 * index, 24, RED), (80, 70 - 2 * index, 24, GREEN)) for index in range(35)]
    again = [frame_with((10, 2 * index, 24, RED)) for index in range(35)]
    video = write_frames(tmp_path / "a.mp4", crossing + [frame_with()] * 30 + again)
    run = run_python(Path(__file__).parents[3] / "examples/count_cars.py", detector_bundle, video)
    assert run.stdout == "1 went up, and 2 went down.\n", run.stderr
