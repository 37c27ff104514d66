import json
import shutil
import zipfile

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import deploykit
from deploykit import ModelError, Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from tests.support import PREPROCESSING, QUICK, TinyResNet, leaves, logit_error, photo, tiny_model


def test_an_int8_bundle_holds_every_graph_with_its_checks(int8_bundle):
    manifest = Bundle.open(int8_bundle).manifest
    precisions = {name: graph.precision for name, graph in manifest.graphs.items()}
    assert precisions == {
        "float": "float32",
        "torchscript": "float32",
        "torchscript_half": "float16",
        "cpu": "int8",
        "gpu": "int8",
        "torchscript_int8": "int8",
    }
    assert {path.name for path in int8_bundle.iterdir()} == {*manifest.files, "manifest.json", "report.html"}
    assert [check.verdict for check in manifest.checks if "dali" not in check.stage] == ["pass"] * 11
    assert manifest.accuracy.count == 10  # a third of the 30 photos


def test_a_bundle_holds_no_path_of_the_machine_that_exported(int8_bundle, fp16_bundle, pytestconfig):
    for file in (*int8_bundle.iterdir(), *fp16_bundle.iterdir()):
        parts = [file.read_bytes()]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                parts = [archive.read(name) for name in archive.namelist()]
        assert not any(bytes(pytestconfig.rootpath) in part for part in parts), file.name


def test_the_callers_module_and_random_state_are_left_alone(tmp_path):
    model = tiny_model().train().double()
    state = torch.get_rng_state()
    deploykit.export(model, out=tmp_path / "bundle")
    assert (model.training, model.fc.weight.dtype) == (True, torch.float64)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_float_layout_bundle_takes_pixels_or_normalised_input(tmp_path, float_bundle):
    out = deploykit.export(tiny_model(), layout="float_nchw", quant="ptq", set=QUICK, out=tmp_path / "bundle")
    pixels = leaves(3)
    with Predictor(out, device="cpu", precision="float32") as ours, Predictor(float_bundle, device="cpu") as usual:
        for batch in (pixels, PREPROCESSING.normalise(pixels)):
            np.testing.assert_allclose(ours.logits(batch), usual.logits(pixels), atol=1e-3)


def test_a_saved_table_gives_the_same_graphs_and_fits_nothing_else(tmp_path, photos):
    first = deploykit.export(tiny_model(), quant="ptq", data=photos, device="cpu", out=tmp_path / "first")
    table = shutil.copy(first / "calibration.json", tmp_path / "table.json")
    second = deploykit.export(tiny_model(), quant="ptq", calib=table, device="cpu", out=tmp_path / "second")
    for name in ("cpu.onnx", "gpu.onnx"):
        assert (first / name).read_bytes() == (second / name).read_bytes()
    with pytest.raises(UsageError, match="other weights"):
        deploykit.export(tiny_model(seed=1), quant="ptq", calib=first, out=second)
    with pytest.raises(UsageError, match="other preprocessing"):
        deploykit.export(tiny_model(), quant="ptq", calib=table, resize=40, out=second)
    table.write_text(json.dumps(json.loads(table.read_text()) | {"format_version": 3}))
    with pytest.raises(UsageError, match="has format 3"):
        deploykit.export(tiny_model(), quant="ptq", calib=table, out=second)


def test_calib_images_is_the_default_data_and_a_bad_file_in_it_is_left_out(tmp_path, photos, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, "calib/images")
    (tmp_path / "calib/images/bad.jpg").touch()
    assert Bundle.open(deploykit.export(tiny_model(), quant="ptq")).manifest.quantization.data == "files"
    assert "bad.jpg: is empty" in caplog.text


class Segments(TinyResNet):
    def forward(self, x):
        return self.stem(x)


def test_a_map_of_values_is_refused_as_a_classifiers_output(tmp_path):
    with pytest.raises(ModelError, match=r"shape \(2, 16, 16, 16\); a classifier or an embedding must"):
        deploykit.export(Segments(), task="classification", out=tmp_path / "bundle")


def test_a_torchvision_checkpoint_gets_torchvisions_own_transform_and_labels(tmp_path):
    model, weights = torchvision.models.squeezenet1_1().eval(), torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    torch.save(model.state_dict(), tmp_path / "a.pth")
    out = deploykit.export("torchvision:squeezenet1_1", checkpoint=tmp_path / "a.pth", score="none", out=tmp_path / "b")
    with Predictor(out, device="cpu") as predictor:
        ranked = sorted(predictor.predict(photo(), topk=1000).predictions, key=lambda entry: entry.index)
    expected = model(weights.transforms()(photo())[None]).detach().numpy()
    assert logit_error(np.array([[entry.score for entry in ranked]]), expected) < 0.01
    assert [entry.label for entry in ranked] == weights.meta["categories"]


def test_resnet18_gives_timms_classes_on_real_photos(resnet18_pact, shared):
    files = sorted((shared / "imagenet-val50").glob("*.JPEG"))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files])).argmax(1)
    for precision, least in (("float32", 49), ("int8", 46)):
        with Predictor(resnet18_pact, device="cpu", precision=precision) as predictor:
            ours = [result.predictions[0].index for result in predictor.predict_many(files)]
        assert (torch.tensor(ours) == expected).sum() >= least
    assert predictor.labels[1] == "goldfish"
