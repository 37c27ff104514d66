import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deploykit
from deploykit import GateError
from deploykit.common.bundle.measurements import Speed
from deploykit.common.bundle.reader import Bundle
from deploykit.common.config.recipes import build_recipe
from deploykit.compiler.export import repair
from deploykit.compiler.export.sealing import explain_speed
from deploykit.compiler.quant import equalization
from deploykit.compiler.sources.loading import load_model
from tests.support import LABELS, QUICK, tiny_model

CIFAR = {"recipe": "cifar10-resnet20", "device": "cpu", "quant": "ptq"}


@pytest.fixture(scope="module")
def cifar(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar")
    for name, source, count in (("data", "train10k", 400), ("val", "test", 1000)):
        with np.load(shared / f"cifar10/{source}.npz") as arrays:
            rows = np.random.default_rng(0).permutation(10_000)[:count]
            np.savez(folder / f"{name}.npz", images=arrays["images"][rows], labels=arrays["labels"][rows])
    return {"data": folder / "data.npz", "val": folder / "val.npz"}


@pytest.fixture
def resnet20(shared):
    flags = {"checkpoint": shared / "cifar10/resnet20-12fca82f.th", "allow_pickle": True}
    model = load_model(build_recipe("cifar10-resnet20", flags)).module
    model.pretrained_cfg = {"input_size": (3, 32, 32)}
    return model.requires_grad_(False)


def plant_outliers(model, channels, size=1000):
    """Inside two blocks. The float function stays as it was."""
    x = torch.randn(2, 3, 32, 32)
    before = model(x)
    for block in (model.layer1[1], model.layer3[0]):
        loudest = block.bn1.weight.abs().topk(channels).indices
        block.bn1.weight[loudest] *= size
        block.bn1.bias[loudest] *= size
        block.conv2.weight[:, loudest] /= size
    torch.testing.assert_close(model(x), before, atol=1e-3, rtol=1e-3)
    return model.requires_grad_()


def test_equalization_undoes_outliers_that_ruin_plain_calibration(resnet20, cifar, tmp_path, monkeypatch):
    model = plant_outliers(resnet20, 2)
    manifest = Bundle.open(deploykit.export(model, **CIFAR, **cifar, out=tmp_path / "b")).manifest
    assert (manifest.accuracy.gate.verdict, manifest.quantization.float_layers) == ("pass", ())

    monkeypatch.setattr(equalization, "_factor", lambda peak, _: torch.ones_like(peak))
    with pytest.raises(
        GateError, match=r"accuracy gate failed: the engine keeps \d\d?\.\d% .* repair is off"
    ) as failure:
        deploykit.export(model, **CIFAR, **cifar, gate={"repair": False}, out=tmp_path / "b")
    assert failure.value.exit_code == 3
    assert Bundle.open(tmp_path / "b").manifest == manifest
    assert "Inputs whose answer changed" in (tmp_path / "b.failed.html").read_text()


@pytest.mark.parametrize("has_data", [True, False])
def test_repair_returns_just_the_layers_around_outliers_that_cannot_be_equalized(resnet20, cifar, tmp_path, has_data):
    """They lie on the skips of the last stage, in channels that begin there."""
    x = torch.randn(2, 3, 32, 32)
    before = resnet20(x)
    for block in resnet20.layer3:
        block.bn2.weight[:2] *= 1000
        block.bn2.bias[:2] *= 1000
    for reader in (resnet20.layer3[1].conv1, resnet20.layer3[2].conv1, resnet20.linear):
        reader.weight[:, :2] /= 1000
    torch.testing.assert_close(resnet20(x), before, atol=1e-3, rtol=1e-3)
    flags = CIFAR | (cifar if has_data else {}) | {"out": tmp_path / "b"}
    manifest = Bundle.open(deploykit.export(resnet20.requires_grad_(), **flags)).manifest
    touched = "layer3.0.conv2 layer3.1.conv1 layer3.1.conv2 layer3.2.conv1 layer3.2.conv2 linear"
    assert set(touched.split()) <= set(manifest.quantization.float_layers)
    if has_data:
        assert " ".join(manifest.quantization.float_layers) == touched
        assert manifest.accuracy.gate.verdict == "pass"
        assert "Before repair" in (tmp_path / "b/report.html").read_text()


@given(st.integers(2, 30).flatmap(lambda count: st.tuples(st.just(count), st.sets(st.integers(0, min(count - 1, 12))))))
def test_the_search_finds_exactly_the_layers_that_are_needed(case):
    count, needed = case
    found = repair.cheapest(list(range(count)), dict.fromkeys(range(count), 1), lambda layers: needed <= set(layers))
    assert found == (None if count - 1 in needed else sorted(needed))


def test_overlap_is_reported_and_a_labelled_share_of_data_is_held_out(tmp_path, photos, caplog):
    for number, file in enumerate(sorted(photos.iterdir())):
        (folder := tmp_path / "sorted" / LABELS[number % 10]).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / f"renamed{number}.jpg")
    flags = {"quant": "ptq", "data": tmp_path / "sorted", "gate": {"kept": 0, "agreement": 0}, "out": tmp_path / "b"}
    accuracy = Bundle.open(deploykit.export(tiny_model(), **flags)).manifest.accuracy
    assert (accuracy.count, accuracy.overlap, accuracy.top1 is None) == (6, 0, False)
    assert Bundle.open(deploykit.export(tiny_model(), val=photos, **flags)).manifest.accuracy.overlap == 30 - 6
    assert "30 of the 30 inputs of `val` are also in `data`" in caplog.text


def test_without_data_a_large_distance_from_float_fails_unless_the_loss_is_accepted(tmp_path):
    flags = {"quant": "ptq", "bits": 3, "keep_float": "block1", "set": [*QUICK, "gate.repair=false"]}
    with pytest.raises(GateError, match=r"float -> simulation for the CPU.*accuracy is probably lost.*repair is off"):
        deploykit.export(tiny_model(), out=tmp_path / "b", **flags)
    manifest = Bundle.open(deploykit.export(tiny_model(), keep=0.7, out=tmp_path / "b", **flags)).manifest
    assert (manifest.accuracy, manifest.quantization.float_layers) == (None, ("block1.conv1", "block1.conv2"))
    assert "Accuracy was not measured" in (tmp_path / "b/report.html").read_text()


@pytest.mark.parametrize(("rate", "warns"), [(100, True), (200, False)])
def test_export_says_when_int8_does_not_pay_and_names_what_is_left_in_float(int8_bundle, caplog, rate, warns):
    manifest = Bundle.open(int8_bundle).manifest
    speed = Speed(**manifest.speed.model_dump() | {"rate": rate, "float_rate": 100})
    explain_speed(speed, ["stem.0"])
    assert ("int8 does not pay" in caplog.text, "Left in float: stem.0" in caplog.text) == (warns, warns)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_names_stay_text(tmp_path, photos):
    markup = "<img src=x onerror=alert(1)>"
    (tmp_path / "val").mkdir()
    for file in photos.iterdir():
        shutil.copy(file, tmp_path / "val" / f"<script>{file.name}")
    flags = {"labels": [f"{markup}{number}" for number in range(10)], "bits": 2, "gate": {"agreement": 0}}
    bundle = deploykit.export(tiny_model(), quant="pact", val=tmp_path / "val", set=QUICK, out=tmp_path / "b", **flags)
    page = Page((bundle / "report.html").read_text())
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert {"polygon", "polyline"} <= page.tags
    for text in (markup, "<script>", "block2.down", "simulation -> cpu graph", "PACT: training loss"):
        assert text in page.text
    assert str(tmp_path) not in page.text
