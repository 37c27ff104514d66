"""Images that are larger than the network's input."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import deploykit
from deploykit import Predictor, UsageError
from deploykit.common.core.geometry import Framing, ious
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing, Tiling
from deploykit.common.core.sampling import Sampling
from deploykit.common.datasets.dataset import open_dataset
from deploykit.common.tasks.boxes import Found, non_max_suppression
from deploykit.common.tasks.tiles import blend_masks, merge_boxes
from deploykit.compiler.meaning.reader import Reader
from deploykit.runtime.media.cpu import CpuFrontEnd
from tests import shapes
from tests.support import QUICK, leaves, tiny_model, write_frames

SPEC = InputSpec(height=48, width=64)


def tiled(**tiling):
    plain = {"resize": (48, 64), "keep_ratio": False, "interpolation": "bilinear", "mean": (0.5,), "std": (0.5,)}
    return Preprocessing(**plain, tiling=Tiling(**tiling))


def conv_segmenter():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 21, 1, bias=False)]
    return nn.Sequential(*layers).eval()


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    out = tmp_path_factory.mktemp("tiled") / "bundle"
    with Predictor(deploykit.export(conv_segmenter(), **shapes.INPUT, tile=True, out=out), device="cpu") as opened:
        yield opened


@given(st.integers(1, 200), st.integers(65, 200), st.sampled_from([0, 0.25, 0.6, 0.75]))
def test_blending_is_the_weighted_sum_of_all_tiles(height, width, overlap):
    framings = Framing.all_of((height, width), SPEC, tiled(overlap=overlap))
    logits = np.random.default_rng(0).normal(size=(len(framings), 3, 48, 64)).astype(np.float32)
    weights = np.outer(*(np.sin(np.pi * (np.arange(side) + 0.5) / side) ** 10 + 1e-12 for side in (48, 64)))
    sums = np.zeros((3, max(height, 48), width))
    for own, (_, _, top, left) in zip(logits, (framing.tile for framing in framings), strict=True):
        sums[:, top : top + 48, left : left + 64] += own * weights
    assert sums.all()
    assert np.mean(blend_masks(logits, framings) == sums[:, :height].argmax(axis=0)) > 0.9999


@pytest.mark.parametrize("size", [(200, 300), (40, 500)])
def test_a_tiled_segmenter_equals_the_network_on_the_whole_image(segmenter, size):
    (pixels,) = leaves(1, spec=InputSpec(height=size[0], width=size[1]))
    with torch.no_grad():
        logits = conv_segmenter()(torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1)
    whole = nn.functional.interpolate(logits, size, mode="bilinear")[0].argmax(0).numpy()
    rows = slice(None) if size[0] >= 48 else slice(-4)  # a strip is padded below
    assert len(np.unique(whole)) > 2
    assert np.mean((segmenter.predict(pixels).mask == whole)[rows]) > 0.995


def test_memory_follows_the_mask_and_not_the_logits(segmenter):
    pixels = np.zeros((1000, 1000, 3), np.uint8)
    tracemalloc.start()
    segmenter.predict(pixels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # the logits of the whole image would take 84 MB


def test_a_videos_frames_are_tiled_however_they_are_asked_for(segmenter, tmp_path):
    video = write_frames(tmp_path / "a.mp4", [shapes.scene(seed)[0] for seed in range(3)])
    masks = np.stack([result.mask for result in segmenter.predict_frames(video)])
    assert masks.shape == (3, 120, 200)
    assert np.array_equal(segmenter.predict(video).mask, masks)
    assert np.array_equal(next(segmenter.predict_timeline(video, 1)).mask, masks)


def seen_by(framing, objects):
    """What a perfect detector finds in one tile."""
    corners = framing.boxes_in_source(framing.boxes_in_input(objects))
    corners = corners[(corners[:, 2:] - corners[:, :2]).min(axis=1) > 1]
    return Found(corners, np.zeros(len(corners), np.int64), np.full(len(corners), 0.9))


@pytest.mark.parametrize("pyramid", [False, True])
@given(st.integers(0, 60), st.integers(0, 60), st.integers(4, 200), st.integers(4, 100))
def test_an_object_has_one_box_wherever_the_seams_fall(pyramid, left, top, width, height):
    beside = [left + width + 2, top, left + width + 12, top + 10]
    objects = np.array([[left, top, left + width, top + height], beside], float)
    framings = Framing.all_of((200, 300), SPEC, tiled(pyramid=pyramid))
    merged = merge_boxes([seen_by(framing, objects) for framing in framings], framings, agnostic=False)
    assert len(merged.scores) == 2
    assert ious(objects, merged.corners).max(axis=1) == pytest.approx([1, 1], abs=0.05)


def test_suppression_across_classes_leaves_one_box():
    found = Found(np.array([[0.0, 0, 10, 10], [0, 0, 10, 11]]), np.array([0, 1]), np.array([0.9, 0.8]))
    assert [len(non_max_suppression(found, 0.5, 9, agnostic).scores) for agnostic in (False, True)] == [2, 1]


def test_a_tiled_detector_is_trained_gated_and_evaluated_on_tiles(scenes, detector_bundle, tmp_path, caplog):
    settings = {"labels": shapes.NAMES, "quant": "pact", "val": scenes / "coco.json", "keep": 0.8, "set": QUICK}
    settings |= {"tile": True, "agnostic_nms": True, "data": scenes, "out": tmp_path / "bundle"}
    bundle = deploykit.export(shapes.ColourDetector(), **shapes.INPUT, **settings)
    measured = deploykit.verify(bundle).accuracy
    assert measured.metrics["ap"] == pytest.approx(deploykit.evaluate(bundle, scenes / "coco.json").metrics["ap"])
    assert measured.metrics["ap50"] > 0.9

    pixels = np.full((1200, 1600, 3), 128, np.uint8)
    pixels[500:510, 700:710] = (230, 20, 20)
    caplog.clear()
    (found,) = Predictor(bundle, precision="float32").predict(pixels).predictions
    assert found.box == pytest.approx((700, 500, 710, 510), abs=1.5)
    assert not caplog.messages
    untiled = shutil.copytree(detector_bundle, tmp_path / "untiled")  # a process says it once for each bundle
    assert not any(result.predictions for result in Predictor(untiled).predict_many([pixels, pixels]))
    assert len([message for message in caplog.messages if "export with `tile=True`" in message]) == 1


def test_calibration_takes_the_tiles_that_prediction_sees(scenes):
    frontend = CpuFrontEnd(SPEC, tiled(), Sampling())
    data = open_dataset(scenes / "images", None).subset(range(2))
    rows = [row.tobytes() for row in Reader(frontend).rows(data)]
    assert sorted(rows) == sorted(tile.tobytes() for file in data for tile in frontend.read(file).rows)
    assert len(rows) > 8


def test_tiles_are_refused_where_they_mean_nothing(tmp_path):
    for settings, message in [({"tile": True}, "boxes and masks"), ({"tile_overlap": 0.5}, "nothing is cut")]:
        with pytest.raises(UsageError, match=message):
            deploykit.export(tiny_model(), **settings, out=tmp_path / "bundle")
