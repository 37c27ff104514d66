"""A detector of one's own, from the export to each command. Its right boxes are known: see `tests/shapes.py`."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

import deploykit
from deploykit import GateError, ModelError, Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.tasks.drawing import colour_of
from tests.server import serving
from tests.shapes import INPUT, NAMES, ColourDetector, scene, write_scenes
from tests.support import QUICK, encoded, need, write_frames

# For each EXIF orientation, what a camera stores for an upright picture.
STORED = {3: Image.Transpose.ROTATE_180, 5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_90}


def assert_boxes(predictions, boxes, width):
    """Within one pixel of the network's input."""
    found = {each.label: each.box for each in predictions}
    assert len(predictions) == 2
    assert np.array([found[name] for name in NAMES]) == pytest.approx(np.array(boxes), abs=width / 48)


def as_camera_stores(pixels, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encoded(Image.fromarray(pixels).transpose(STORED[orientation]), "JPEG", exif=exif, quality=95)


@pytest.fixture(scope="module")
def letterboxed(tmp_path_factory):
    out = tmp_path_factory.mktemp("letterbox") / "bundle"
    return deploykit.export(ColourDetector(), **INPUT, labels=NAMES, letterbox=True, pad_at="corner", out=out)


@pytest.mark.parametrize("frontend", ["cpu", "dali"])
@pytest.mark.parametrize("bundle", ["detector_bundle", "letterboxed"])
def test_boxes_are_in_pixels_of_the_upright_source(request, bundle, frontend):
    if frontend == "dali":
        need("nvidia.dali", "dali")
    with Predictor(request.getfixturevalue(bundle), frontend=frontend, device="cpu") as predictor:
        for width, height in ((200, 120), (150, 150), (3000, 1600)):  # the last is decoded at a reduced size
            pixels, boxes, _ = scene(0, width, height)
            for source in (pixels, encoded(pixels, "JPEG"), *(as_camera_stores(pixels, turn) for turn in STORED)):
                assert_boxes(predictor.predict(source).predictions, boxes, width)


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime", "torch", "torchscript"])
def test_every_runtime_finds_the_boxes(detector_bundle, runtime):
    pixels, boxes, _ = scene(1)
    with Predictor(detector_bundle, runtime=runtime, device="cpu") as predictor:
        assert predictor.task == "detection"
        assert_boxes(predictor.predict(pixels).predictions, boxes, 200)
        assert predictor.predict(np.full_like(pixels, 128)).predictions == ()


def test_a_video_gives_the_boxes_of_each_sampled_frame(detector_bundle, tmp_path):
    clip = write_frames(tmp_path / "clip.mp4", [scene(seed)[0] for seed in range(16)])
    result = Predictor(detector_bundle, device="cpu").predict(clip)
    assert len(result.frames) == 8
    for frame in result.frames:
        assert_boxes([each for each in result.predictions if each.frame == frame], scene(frame)[1], 200)


def test_the_gate_and_eval_measure_ap_on_coco_and_on_voc(cli, detector_bundle, scenes):
    accuracy = Bundle.open(detector_bundle).manifest.accuracy
    assert accuracy.precision == "int8"
    assert accuracy.metrics["ap"] > 0.8
    assert accuracy.float_metrics["ap50"] == 1
    for data in (scenes / "coco.json", scenes):
        printed = json.loads(cli("eval", data, "-b", detector_bundle, "--device", "cpu", "--json", "--by-class").out)
        assert printed["metrics"] == pytest.approx(accuracy.metrics, abs=0.01)  # the order of equal scores differs
    assert cli("verify", scenes / "images", "-b", detector_bundle).status == 0
    assert (detector_bundle / "report.html").read_text().count("data:image/jpeg") == 8


@pytest.mark.parametrize(("val", "measure"), [("coco.json", "AP"), ("images", "probably keeps")])
def test_the_gate_fails_when_quantization_moves_the_boxes(scenes, tmp_path, val, measure):
    """The planted fault is an offset so large that 8 bits cannot hold the colours beside it."""

    class Drowned(ColourDetector):
        def __init__(self):
            super().__init__()
            harmless, offset = nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, 3, 1)
            harmless.weight.data, offset.weight.data = torch.eye(3)[..., None, None], torch.eye(3)[..., None, None]
            offset.bias.data.fill_(1001)
            self.colours = nn.Sequential(harmless, offset, nn.Tanhshrink(), self.colours)

    settings = {"labels": NAMES, "quant": "ptq", "val": scenes / val, "out": tmp_path / "bundle"}
    settings["data"] = write_scenes(tmp_path / "others", 20, first=100)
    with pytest.raises(GateError, match=measure):
        deploykit.export(Drowned(), **INPUT, **settings, set=[*QUICK, "gate.repair=false"])
    mended = Bundle.open(deploykit.export(Drowned(), **INPUT, **settings, keep=0.9, set=QUICK)).manifest
    assert "colours.3" in mended.quantization.float_layers


def test_csv_has_the_corners_and_draw_paints_them(cli, detector_bundle, scenes, tmp_path):
    run = cli("predict", scenes / "images/2.jpg", "-b", detector_bundle, "--format", "csv", "--draw", "drawn")
    red = next(row for row in csv.DictReader(io.StringIO(run.out)) if row["label"] == "red")
    x0, y0, x1, y1 = box = [float(red[side]) for side in ("x0", "y0", "x1", "y1")]
    assert box == pytest.approx(scene(2)[1][0], abs=4)
    on_the_line = Image.open(tmp_path / "drawn/2.jpg").getpixel((int((x0 + x1) / 2), int(y1)))
    assert on_the_line[2] > 150  # the blue of class 0, where the photo is grey or red
    assert colour_of(0)[2] > 200
    assert y0 < y1
    assert "--masks needs a segmenter" in cli("predict", scenes / "images", "-b", detector_bundle, "--masks", "m").err
    assert "lies in the input" in cli("predict", scenes, "-b", detector_bundle, "--draw", scenes / "drawn").err


def test_the_server_gives_boxes_on_both_of_its_interfaces(detector_bundle, scenes):
    photo = (scenes / "images/3.jpg").read_bytes()
    expected = Predictor(detector_bundle, device="cpu").predict(photo).to_dict()["predictions"]
    with serving(detector_bundle) as server:
        assert server.request("/predict", photo).json["predictions"] == expected
        tensor = {"name": "encoded", "datatype": "UINT8", "shape": [1, len(photo)], "data": list(photo)}
        (output,) = server.request("/v2/models/model/infer", json.dumps({"inputs": [tensor]})).json["outputs"]
    assert output["shape"] == [1, 2, 7]
    assert output["data"][:6] == pytest.approx([*expected[0]["box"], expected[0]["score"], expected[0]["index"]])


class AsCentres(ColourDetector):
    def forward(self, images):
        found = super().forward(images)
        starts, ends = (found["boxes"] / torch.tensor([64.0, 48, 64, 48])).split(2, dim=2)
        return found["scores"], torch.cat([(starts + ends) / 2, (ends - starts) * 0.999], dim=2)


def test_a_tuple_with_centres_in_fractions_is_read_once_its_format_is_given(tmp_path):
    with pytest.raises(UsageError, match="box_format=cxcywh"):
        deploykit.export(AsCentres(), **INPUT, labels=NAMES, out=tmp_path / "b")
    bundle = deploykit.export(AsCentres(), **INPUT, labels=NAMES, box_format="cxcywh", out=tmp_path / "b")
    pixels, boxes, _ = scene(4)
    assert_boxes(Predictor(bundle, device="cpu").predict(pixels).predictions, boxes, 200)


def test_what_would_be_a_guess_or_cannot_be_static_is_refused(tmp_path):
    class AfterSuppression(ColourDetector):
        def forward(self, images):
            found = super().forward(images)
            scores, labels = found["scores"].max(2)
            return {"boxes": found["boxes"], "scores": scores, "labels": labels}

    with pytest.raises(UsageError, match="background=first"):
        deploykit.export(ColourDetector(), **INPUT, out=tmp_path / "b")
    with pytest.raises(ModelError, match="before non-maximum suppression"):
        deploykit.export(AfterSuppression(), **INPUT, out=tmp_path / "b")
    with pytest.raises(ModelError, match="fasterrcnn_resnet50_fpn is a two-stage detector"):
        deploykit.export("torchvision:fasterrcnn_resnet50_fpn", out=tmp_path / "b")


class AssignsSlices(ColourDetector):
    """Decodes its boxes as YOLO heads do, into centres and sizes in pixels."""

    def forward(self, images):
        found = super().forward(images)
        corners, boxes = found["boxes"], found["boxes"].clone()
        boxes[..., :2] = (corners[..., :2] + corners[..., 2:]) / 2
        boxes[..., 2:] = corners[..., 2:] - corners[..., :2]
        return {"conf": found["scores"], "bboxes": boxes}


def test_prepare_qat_keeps_a_detectors_own_outputs_and_slice_assignments_quantize(scenes, tmp_path):
    settings = {key: INPUT[key] for key in ("input_size", "mean", "std", "device")} | {"data": scenes, "labels": NAMES}
    pixels, boxes, _ = scene(0)
    batch = torch.tensor(np.array(Image.fromarray(pixels).resize((64, 48)))).permute(2, 0, 1)[None] / 127.5 - 1
    for model in (AsCentres(), AssignsSlices()):
        prepared = deploykit.prepare_qat(model, **settings, box_format="cxcywh")
        torch.testing.assert_close(prepared.eval()(batch), model(batch), rtol=0.03, atol=0.02)
    bundle = deploykit.export(prepared, out=tmp_path / "bundle")
    assert_boxes(Predictor(bundle, device="cpu").predict(pixels).predictions, boxes, 200)


def test_a_classifier_that_also_gives_one_box_stays_a_classifier(tmp_path):
    class Localiser(ColourDetector):
        def forward(self, images):
            found = super().forward(images)
            return {"logits": found["scores"][:, 0], "box": found["boxes"][:, 0]}

    assert (
        Bundle.open(deploykit.export(Localiser(), **INPUT, out=tmp_path / "b")).manifest.meaning.task
        == "classification"
    )
