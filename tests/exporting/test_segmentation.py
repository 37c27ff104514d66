"""A segmenter of one's own, from the export to each command. Its right masks are known: see `tests/shapes.py`."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

import deploykit
from deploykit import GateError, Predictor
from deploykit.bundle.reader import Bundle
from tests.server import serving
from tests.shapes import INPUT, MASK_NAMES, colour_segmenter, scene
from tests.support import QUICK, encoded, need, write_frames


def assert_mask(mask, truth):
    assert mask.shape == truth.shape
    assert (mask == truth).mean() > 0.96


@pytest.fixture(scope="module")
def letterboxed(tmp_path_factory):
    return deploykit.export(colour_segmenter(), **INPUT, letterbox=True, out=tmp_path_factory.mktemp("letterbox") / "b")


@pytest.mark.parametrize("frontend", ["cpu", "dali"])
@pytest.mark.parametrize("bundle", ["segmenter_bundle", "letterboxed"])
def test_a_mask_has_the_size_of_the_upright_source(request, bundle, frontend):
    if frontend == "dali":
        need("nvidia.dali", "dali")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Predictor(request.getfixturevalue(bundle), frontend=frontend, device="cpu") as predictor:
        for size in ((200, 120), (2000, 1200)):  # the second is decoded at a reduced size
            pixels, _, truth = scene(0, *size)
            assert_mask(predictor.predict(pixels).mask, truth)
            assert_mask(predictor.predict(encoded(np.rot90(pixels), "JPEG", exif=exif)).mask, truth)


def test_predictions_are_the_classes_by_their_share_of_the_pixels(segmenter_bundle):
    result = Predictor(segmenter_bundle, device="cpu").predict(scene(1)[0])
    shares = {name: (result.mask == index).mean() for index, name in enumerate(MASK_NAMES)}
    assert {each.label: each.score for each in result.predictions} == pytest.approx(shares)
    assert result.predictions[0].label == "ground"


def test_masks_are_written_for_photos_and_for_each_sampled_frame(cli, segmenter_bundle, scenes, tmp_path):
    clip = write_frames(tmp_path / "clip.mp4", [scene(seed)[0] for seed in range(3)])
    run = cli("predict", scenes / "images/5.jpg", clip, "-b", segmenter_bundle, "--masks", "masks", "--draw", "drawn")
    assert run.status == 0, run.err
    for name, seed in (("5", 5), ("clip.000000", 0), ("clip.000002", 2)):
        assert_mask(np.array(Image.open(tmp_path / f"masks/{name}.png")), scene(seed)[2])
        assert Image.open(tmp_path / f"drawn/{name}.jpg").size == (200, 120)


def test_the_gate_and_eval_measure_miou(cli, segmenter_bundle, scenes):
    accuracy = Bundle.open(segmenter_bundle).manifest.accuracy
    assert accuracy.precision == "int8"
    assert 0.9 < accuracy.metrics["miou"] < 1
    printed = json.loads(cli("eval", scenes, "-b", segmenter_bundle, "--device", "cpu", "--json", "--by-class").out)
    assert printed["metrics"] == pytest.approx(accuracy.metrics)
    assert {each["label"] for each in printed["classes"]} == set(MASK_NAMES)


@pytest.mark.parametrize(("val", "measure"), [("", "mIoU"), ("images", "overlaps float")])
def test_the_gate_fails_when_quantization_loses_the_classes(scenes, tmp_path, val, measure):
    """The planted fault is an offset so large that 8 bits cannot hold the colours beside it."""
    offset = nn.Conv2d(3, 3, 1)
    offset.weight.data, offset.bias.data = torch.eye(3)[..., None, None], torch.full((3,), 10_001.0)
    model = nn.Sequential(offset, nn.Tanhshrink(), colour_segmenter())
    settings = {"quant": "ptq", "val": scenes / val, "data": scenes, "set": [*QUICK, "gate.repair=false"]}
    with pytest.raises(GateError, match=measure):
        deploykit.export(model, **INPUT, **settings, out=tmp_path / "bundle")


def test_one_logit_for_each_pixel_is_a_foreground(tmp_path):
    model = colour_segmenter()
    model[1].weight.data, model[1].bias.data = model[1].weight.data[1:2], model[1].bias.data[1:2]
    bundle = deploykit.export(model, **INPUT, labels=["red"], out=tmp_path / "bundle")
    pixels, _, truth = scene(2)
    with Predictor(bundle, device="cpu") as predictor:
        assert predictor.labels == ("__background__", "red")
        assert_mask(predictor.predict(pixels).mask, truth == 1)


def test_the_server_adds_the_mask_when_asked(segmenter_bundle, scenes):
    photo = (scenes / "images/3.jpg").read_bytes()
    with serving(segmenter_bundle) as server:
        assert "masks" not in server.request("/predict", photo).json
        (png,) = server.request("/predict?mask=true", photo).json["masks"]
    assert_mask(np.array(Image.open(io.BytesIO(base64.b64decode(png)))), scene(3)[2])
