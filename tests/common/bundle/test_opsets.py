"""`pack --opset`. The expected values are those of the original graph on ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import deploykit
from deploykit import GateError, Predictor, UsageError
from deploykit.common.bundle import opsets
from deploykit.common.bundle.reader import Bundle
from tests.support import run_python

IR_VERSIONS = {20: 9, 17: 8, 16: 8, 13: 7, 11: 6}  # from ONNX's table of releases
CONSTANTS = """
    float[5] five = {1, -2, 3, 0.5, 1}, float[4] four = {1, 2, 3, 0.5}, float[4] scales = {1, 1, 2, 2}, float two = {2},
    int64[1] rest = {-1}, int64[2] sizes = {1, 3}, float[2, 1, 2, 2] grid = {0, 0.3, -0.5, 0.9, 0.1, 0.2, 0.7, -1}
"""
STEPS = [
    "y = Gelu(x)",
    'y = Gelu<approximate="tanh">(x)',
    "y = Mish(x)",
    "y = HardSwish(x)",
    "y = LayerNormalization<epsilon=0.1>(x, five, five)",
    "y = LayerNormalization<axis=2>(x, five)",
    "a = Cast<to=10>(x) b = Cast<to=10>(five) c = LayerNormalization(a, b) d = Gelu(c) y = Cast<to=1>(d)",
    "y = BatchNormalization<training_mode=0>(x, four, four, four, four)",
    "a, y = Split<axis=3, num_outputs=2>(x)",
    "a, y = Split<axis=1>(x, sizes)",
    "a = Shape<start=1, end=2>(x) b = Concat<axis=0>(a, rest) c = Softmax(x) y = Reshape<allowzero=1>(c, b)",
    "a = Shape<start=-2>(x) y = Cast<to=1>(a)",
    "y = Softmax<axis=1>(x)",
    "a = Pow(x, two) b = ReduceMean(a, rest) y = Identity(b)",
    'y = Resize<mode="linear", antialias=0, keep_aspect_ratio_policy="stretch">(x, "", scales)',
]


def write_graph(path, step):
    text = f'<ir_version: 10, opset_import: ["": 20]> g (float[2, 4, 3, 5] x) => (y) <{CONSTANTS}> {{ {step} }}'
    onnx.save(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text)), path)
    return path


def output_of(path):
    values = np.random.default_rng(0).normal(0, 2, (2, 4, 3, 5)).astype(np.float32)
    return onnxruntime.InferenceSession(path).run(None, {"x": values})[0]


def versions_of(path):
    model = onnx.load(path)
    return model.ir_version, [(each.domain, each.version) for each in model.opset_import]


@pytest.mark.parametrize(
    ("step", "opset"),
    [*((step, opset) for step in STEPS for opset in (17, 13, 11)), ('y = GridSample<mode="linear">(x, grid)', 16)],
)
def test_an_operator_keeps_its_values(tmp_path, step, opset):
    path = write_graph(tmp_path / "a.onnx", step)
    expected = output_of(path)
    opsets.convert_file(path, opset)
    assert versions_of(path) == (IR_VERSIONS[opset], [("", opset)])
    assert output_of(path) == pytest.approx(expected, abs=1e-2 if "to=10" in step else 1e-5)


@pytest.mark.parametrize(
    ("step", "operator", "lowest"),
    [
        ("y = GridSample(x, grid)", "GridSample", 16),
        ("a = Relu(x) y = Trilu(a)", "Trilu", 14),
        ('y = Resize<mode="linear", antialias=1>(x, "", scales)', "Resize", 18),
    ],
)
def test_an_operator_that_prevents_it_is_named(tmp_path, step, operator, lowest):
    with pytest.raises(UsageError, match=f"cannot express the {operator} of a.onnx; give `opset={lowest}`"):
        opsets.convert_file(write_graph(tmp_path / "a.onnx", step), 13)


@pytest.mark.parametrize(
    ("bundle", "graph", "asked", "opset"),
    [
        ("int8_bundle", "cpu", 13, 13),
        ("detector_bundle", "cpu", 17, 17),
        ("float_bundle", "float", 11, 11),
        ("fp16_bundle", "gpu", 21, 20),
    ],
)
def test_a_converted_bundle_verifies_and_keeps_its_metadata(request, cli, tmp_path, bundle, graph, asked, opset):
    whole, packed, file = request.getfixturevalue(bundle), tmp_path / "packed", f"{graph}.onnx"
    assert cli("pack", "-b", whole, "-o", packed, "--opset", asked).status == 0
    assert versions_of(packed / file) == (IR_VERSIONS[opset], [("", opset)])
    assert onnx.load(packed / file).metadata_props == onnx.load(whole / file).metadata_props
    assert deploykit.verify(packed, device="cpu")
    assert Bundle.open(deploykit.pack(packed, tmp_path / "again").path).manifest.packed.opset == asked


def test_a_converted_bundle_gives_the_same_answers(int8_bundle, photos, tmp_path):
    packed = deploykit.pack(int8_bundle, tmp_path / "packed", opset=13).path
    with Predictor(int8_bundle, device="cpu") as whole, Predictor(packed, device="cpu") as old:
        assert old.predict(photos / "00.jpg") == whole.predict(photos / "00.jpg")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"opset": 11}, "QuantizeLinear of cpu.onnx; give `opset=13`"),
        ({"opset": 17, "target": "gpu"}, "Linear of gpu.onnx; give `opset=23`"),
        ({"opset": 9}, "a whole number from 11 up"),
    ],
)
def test_an_opset_that_is_too_old_is_refused(int8_bundle, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        deploykit.pack(int8_bundle, tmp_path / "packed", **settings)
    assert not (tmp_path / "packed").exists()


@pytest.mark.parametrize("bundle", ["float_bundle", "int8_bundle"])
def test_a_wrong_conversion_is_not_written(request, tmp_path, monkeypatch, bundle):
    def convert_wrongly(model, opset):
        converted = convert(model, opset)
        next(node for node in converted.graph.node if node.op_type == "Sub").op_type = "Add"
        return converted

    whole, convert = request.getfixturevalue(bundle), onnx.version_converter.convert_version
    monkeypatch.setattr(onnx.version_converter, "convert_version", convert_wrongly)
    with pytest.raises(GateError, match="The conversion changes"):
        deploykit.pack(whole, tmp_path / "packed", opset=13)
    assert not (tmp_path / "packed").exists()


def test_only_a_conversion_needs_onnx_and_nothing_needs_torch(int8_bundle, tmp_path):
    script = (
        "import sys, deploykit\n"
        "for opset in (None, 13):\n"
        "    deploykit.pack(*sys.argv[1:], opset=opset)\n"
        "    print(*sorted({'onnx', 'torch'} & sys.modules.keys()))"
    )
    assert run_python("-c", script, int8_bundle, tmp_path / "packed").stdout == "\nonnx\n"
