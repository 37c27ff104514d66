"""`keyframes`: which frames are taken, against a full decode and its own marks of keyframes."""

import json

import numpy as np
import pytest

from deploykit import Predictor, UsageError
from deploykit.common.config.recipes import build_recipe
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.sampling import Sampling
from deploykit.runtime.media import timeline
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.resize import Picture, fit
from tests.support import PREPROCESSING, SPEC, all_frames, pyav, write_video

EVERY_30 = {"x264-params": "keyint=30:min-keyint=30:scenecut=0"}
OPEN_GROUPS = {"x264-params": "keyint=30:min-keyint=30:scenecut=0:open-gop=1:b-adapt=0:bframes=3"}


def keyframes_of(path):
    with pyav().open(str(path)) as container:
        return [index for index, frame in enumerate(container.decode(video=0)) if frame.key_frame]


@pytest.mark.parametrize("options", [EVERY_30, OPEN_GROUPS])
@pytest.mark.parametrize(("suffix", "indexed"), [("mp4", False), ("mp4", True), ("mkv", False)])
def test_the_nearest_keyframes_are_taken_once_each_and_named(tmp_path, monkeypatch, options, suffix, indexed):
    if indexed:
        monkeypatch.setattr(timeline, "_INDEXED_FROM_FRAMES", 1)
    path = write_video(tmp_path / f"clip.{suffix}", 100, options=options)
    rows, indices, _ = CpuFrontEnd(SPEC, PREPROCESSING, Sampling(keyframes=True)).read(path)
    assert list(indices) == keyframes_of(path) == [0, 30, 60, 90]
    frames = all_frames(path)
    expected = [fit(Picture.of(frames[index]), PREPROCESSING, SPEC) for index in indices]
    assert np.abs(np.array(rows, int) - expected).mean() < 1.5


def test_a_clip_repeats_keyframes_to_keep_its_length(tmp_path):
    path = write_video(tmp_path / "clip.mp4", 100, options=EVERY_30)
    spec = InputSpec(height=32, width=32, frames=8)
    (clip,), indices, _ = CpuFrontEnd(spec, PREPROCESSING, Sampling(keyframes=True)).read(path)
    assert indices == (0, 30, 30, 30, 60, 60, 90, 90)  # for 6, 18, 31, 43, 56, 68, 81 and 93
    assert len(clip) == 8


def test_a_windows_frames_stay_inside_it(float_bundle, tmp_path):
    path = write_video(tmp_path / "clip.mp4", 100, options=EVERY_30)
    with Predictor(float_bundle, keyframes=True) as predictor:
        results = list(predictor.predict_timeline(path, window=2))
    assert [{frame // 50 for frame in result.frames} for result in results] == [{0}, {1}]
    assert results[1].frames == (60, 90)


def test_a_video_without_seeking_gives_exact_frames_and_says_so(cli, float_bundle, tmp_path):
    path = write_video(tmp_path / "clip.avi", 80, codec="mpeg4")
    run = cli("predict", path, "-b", float_bundle, "--keyframes", "--format", "jsonl")
    assert "exact frames are taken and not keyframes" in run.err
    assert json.loads(run.out)["frames"] == list(range(5, 80, 10))


def test_a_job_is_resumed_only_with_the_same_frames(cli, float_bundle, tmp_path):
    job = ["predict", write_video(tmp_path / "clip.mp4"), "-b", float_bundle, "--output", "all.jsonl"]
    assert cli(*job, "--keyframes").status == 0
    assert "was begun with --keyframes" in cli(*job, "--resume").err
    assert cli(*job, "--resume", "--keyframes").status == 0


def test_a_dense_clip_cannot_be_made_of_keyframes():
    with pytest.raises(UsageError, match="too far apart"):
        build_recipe(flags={"sampling": {"frames_per_segment": 4, "keyframes": True}})
