"""Finished graphs as models. The right answers are those of ONNX Runtime, or of the module that was written out."""

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from onnx import TensorProto, helper
from torch import nn

import deploykit
from deploykit import GateError, ModelError, Predictor, UsageError, load_graph
from deploykit.common.bundle.reader import Bundle
from deploykit.compiler.sources.graph_files.operators import OPERATORS
from deploykit.compiler.sources.quiet import quietly
from tests.shapes import INPUT, MASK_NAMES, SIZE, colour_segmenter, scene
from tests.support import QUICK

IMAGES = torch.rand(3, 3, *SIZE, generator=torch.Generator().manual_seed(0))
LABELS = list("abcde")


class Net(nn.Module):
    """Its channel shuffle and its last reshape write the batch size into the file."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.mix, self.fc = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 5)
        self.eval()

    def forward(self, images):
        x = self.stem(images)
        count, _, height, width = x.shape
        x = x.reshape(count * 4, 2, height, width).transpose(0, 1)
        first, second = (half.reshape(count, 4, height, width) for half in x)
        return self.fc(self.mix(torch.cat([second, first], 1)).relu().amax((2, 3)).view(count, 8))


class ChannelsLast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        output = self.model(pixels.float().permute(0, 3, 1, 2) / 127.5 - 1)
        return output.permute(0, 2, 3, 1) if output.ndim == 4 else output


def written(model, path, example=IMAGES[:1], dynamo=False, **options):
    with quietly():
        torch.onnx.export(model, (example,), path, dynamo=dynamo, verbose=False, input_names=["x"], **options)
    return path


def assert_same(graph, model, images=IMAGES, tolerance=1e-4):
    with torch.no_grad():
        for batch in (images[:1], images):
            torch.testing.assert_close(graph(batch), model(batch), atol=tolerance, rtol=tolerance)


@pytest.fixture(scope="module")
def net_file(tmp_path_factory):
    return written(Net(), tmp_path_factory.mktemp("graph") / "net.onnx", opset_version=11)


@pytest.mark.parametrize("opset", [9, 11, 13, 17])
def test_a_file_with_a_batch_of_one_takes_any_batch(opset, tmp_path):
    assert_same(load_graph(written(Net(), tmp_path / "net.onnx", opset_version=opset)), Net())


def test_a_larger_fixed_batch_is_freed(tmp_path):
    assert_same(load_graph(written(Net(), tmp_path / "net.onnx", IMAGES[:2])), Net())


def test_free_sides_take_each_size(tmp_path):
    graph = load_graph(written(Net(), tmp_path / "net.onnx", dynamic_axes={"x": {0: "n", 2: "h", 3: "w"}}))
    assert_same(graph, Net())
    assert_same(graph, Net(), IMAGES[..., :20, :30])


class Depth(nn.Conv2d):
    def forward(self, images):
        return nn.functional.interpolate(super().forward(images), images.shape[2:], mode="bilinear").squeeze(1)


def test_a_branch_on_a_free_size_is_followed_once_the_size_is_given(tmp_path):
    model = Depth(3, 1, 3, 2)
    path = written(model, tmp_path / "depth.onnx", dynamic_axes={"x": {0: "n", 2: "h", 3: "w"}})
    with pytest.raises(ModelError, match="give the size of the input"):
        load_graph(path)
    assert_same(load_graph(path, input_shape=(3, *SIZE)), model)


def test_float16_is_read_as_float32(tmp_path):
    assert_same(load_graph(written(Net().half(), tmp_path / "net.onnx", IMAGES[:1].half())), Net(), tolerance=5e-3)


def test_external_data_is_read_and_its_absence_is_named(net_file, tmp_path):
    onnx.save(
        onnx.load(net_file), tmp_path / "net.onnx", save_as_external_data=True, location="w.bin", size_threshold=99
    )
    assert_same(load_graph(tmp_path / "net.onnx"), Net())
    (tmp_path / "w.bin").unlink()
    with pytest.raises(ModelError, match=r"w\.bin"):
        load_graph(tmp_path / "net.onnx")


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_transformer_from_either_exporter_is_read(dynamo, tmp_path):
    model = timm.models.VisionTransformer(SIZE, 16, num_classes=5, embed_dim=16, depth=1, num_heads=2).eval()
    assert_same(load_graph(written(model, tmp_path / "vit.onnx", dynamo=dynamo)), model)


def test_programs_need_allow_pickle_and_then_take_any_batch(tmp_path):
    with quietly():
        torch.jit.trace(Net(), IMAGES[:1]).save(tmp_path / "net.pt")
        torch.export.save(torch.export.export(Net(), (IMAGES[:1],)), tmp_path / "net.pt2")
    for name in ("net.pt", "net.pt2"):
        with pytest.raises(UsageError, match="runs its code; if you trust it, pass `allow_pickle=True"):
            load_graph(tmp_path / name)
        graph = load_graph(tmp_path / name, allow_pickle=True, input_shape=(3, *SIZE))
        assert_same(graph, Net())
        assert_same(graph.by_the_file, Net())
    with pytest.raises(UsageError, match="does not store the size of its input"):
        load_graph(tmp_path / "net.pt", allow_pickle=True)


def one_node(path, op_type, inputs=("x",), domain=""):
    images = [helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 3, 8, 8)) for name in dict.fromkeys(inputs)]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node(op_type, inputs, ["y"], domain=domain)], "g", images, [output])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid(each, 20) for each in {"", domain}]), path)
    return path


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (("Det",), "graph.onnx uses the operator Det, which deploykit lacks"),
        (("Deform", "x", "mmcv"), "uses the operator mmcv.Deform"),
        (("NonMaxSuppression", "xx"), "export the model without its non-maximum suppression"),
        (("QuantizeLinear", "xx"), r"is already quantized \(it has QuantizeLinear\)"),
        (("Add", "xz"), "must take one batch of images, and nothing else"),
    ],
)
def test_a_graph_that_cannot_be_read_is_refused_with_its_cause(node, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load_graph(one_node(tmp_path / "graph.onnx", *node))


def test_a_file_that_is_cut_short_or_is_a_pointer_is_named(net_file, tmp_path):
    for content, message in ((net_file.read_bytes()[:999], "cannot be read"), (b"version https://git-lfs", "LFS")):
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(ModelError, match=message):
            load_graph(tmp_path / "bad.onnx")


def test_a_file_goes_through_pact_and_is_checked_against_onnx_runtime(net_file, tmp_path):
    settings = {key: value for key, value in INPUT.items() if key != "input_size"}
    bundle = deploykit.export(
        net_file, **settings, labels=LABELS, quant="pact", keep=0.5, set=QUICK, out=tmp_path / "b"
    )
    manifest = Bundle.open(bundle).manifest
    assert {check.stage: check.verdict for check in manifest.checks}["net.onnx -> eager model"] == "pass"
    assert [node.op_type for node in onnx.load(bundle / "cpu.onnx").graph.node].count("QuantizeLinear") >= 2
    pixels = scene(0, *SIZE[::-1])[0]
    session = onnxruntime.InferenceSession(net_file, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"x": np.float32(pixels / 127.5 - 1).transpose(2, 0, 1)[None]})
    with Predictor(bundle, precision="float32") as predictor:
        best = predictor.predict(pixels).predictions[0]
    assert best.score == pytest.approx(torch.tensor(logits).softmax(1).max().item(), abs=1e-4)


def test_an_operator_that_is_misread_fails_the_export_even_inside_a_wrapper(net_file, monkeypatch, tmp_path):
    monkeypatch.setitem(OPERATORS, "Relu", lambda call: call[0].relu() * 1.05)
    with pytest.raises(GateError, match=r"net\.onnx -> eager model"):
        deploykit.export(nn.Sequential(load_graph(net_file)), **INPUT, labels=LABELS, out=tmp_path / "b")


def test_a_segmenter_that_takes_bytes_and_has_its_channels_last_needs_no_settings(tmp_path):
    pixels, _, mask = scene(0, *SIZE[::-1])
    path = written(ChannelsLast(colour_segmenter()), tmp_path / "net.onnx", torch.tensor(pixels[None]))
    with Predictor(deploykit.export(path, labels=MASK_NAMES, out=tmp_path / "b")) as predictor:
        assert np.mean(predictor.predict(pixels).mask == mask) > 0.9


@pytest.mark.parametrize("name", ["yolox_nano", "FastestDet", "ultraface", "fsanet"])
def test_a_strangers_file_gives_onnx_runtimes_outputs(shared, name):
    path = shared / "models" / f"{name}.onnx"
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (image,) = session.get_inputs()
    images = np.random.default_rng(0).random((3, *image.shape[1:]), np.float32)
    expected = zip(*(session.run(None, {image.name: each[None]}) for each in images), strict=True)
    with torch.no_grad():
        for ours, theirs in zip(load_graph(path).run(torch.from_numpy(images)), expected, strict=True):
            np.testing.assert_allclose(ours, np.concatenate(theirs), atol=1e-3)


def test_a_wrong_size_and_a_wrong_background_are_named(shared, tmp_path):
    path, flags = shared / "models/ultraface.onnx", {"mean": (0.5,) * 3, "std": (0.5,) * 3, "out": tmp_path / "b"}
    with pytest.raises(ModelError, match="takes images of 3x240x320, and not of 3x320x240"):
        deploykit.export(path, resize_to=(320, 240), **flags)
    with pytest.raises(UsageError, match="first score wins in most boxes"):
        deploykit.export(path, background="last", **flags)
