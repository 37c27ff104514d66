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
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.meaning.prepared import prepare_model
from deploykit.compiler.planning.plan import plan_export
from tests.server import serving
from tests.shapes import INPUT, MASK_NAMES, colour_segmenter, scene, write_scenes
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


@pytest.mark.parametrize(("val", "measure"), [("", "mIoU"), ("images", "probably keeps")])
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


def test_masks_that_count_from_1_stop_eval_until_it_is_told(cli, segmenter_bundle, tmp_path):
    mask = scene(0)[2] + 1
    mask[0] = 0
    Image.fromarray(mask).save(write_scenes(tmp_path / "val", 1) / "masks/0.png")
    arguments = ("eval", tmp_path / "val", "-b", segmenter_bundle, "--device", "cpu", "--json")
    assert "turn --reduce-labels on" in cli(*arguments).err
    assert json.loads(cli(*arguments, "--reduce-labels").out)["miou"] > 0.9


@pytest.mark.parametrize(
    ("key", "given"), [("do_reduce_labels", None), ("reduce_labels", None), ("reduce_labels", False)]
)
def test_a_processor_that_reduces_labels_is_followed_unless_the_user_says_otherwise(tmp_path, key, given):
    need("transformers", "hf")
    import transformers

    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**sizes)).save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(size={"height": 64, "width": 64}, **{key: True}).save_pretrained(tmp_path)
    recipe = build_recipe(flags={"model": f"hf:{tmp_path}", "reduce_labels": given, "device": "cpu"})
    assert prepare_model(plan_export(recipe)).classes.reduce_labels is (given is None)


def test_the_server_adds_the_mask_when_asked(segmenter_bundle, scenes):
    photo = (scenes / "images/3.jpg").read_bytes()
    with serving(segmenter_bundle) as server:
        assert "masks" not in server.request("/predict", photo).json
        (png,) = server.request("/predict?mask=true", photo).json["masks"]
    assert_mask(np.array(Image.open(io.BytesIO(base64.b64decode(png)))), scene(3)[2])
