"""A verdict is given only on what was measured: the right graph, enough inputs, and labels that mean something."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

import deploykit
from deploykit import GateError, Predictor, UnavailableError
from deploykit.common.bundle.graphs import StoredFile, sha256_of
from deploykit.common.bundle.measurements import GateLimits
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host import machine
from deploykit.common.host.libraries import import_onnxruntime
from deploykit.common.host.machine import CPU
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.tensorrt import TensorRtRtxRuntime
from deploykit.runtime.engines.torch import TorchRuntime
from deploykit.runtime.engines.torchscript import TorchScriptRuntime
from tests.support import QUICK, agreement_gate, kept_gate, leaves, tiny_model

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")
SMALL = {"input_size": 32, "resize": 32, "interpolation": "bilinear", "mean": (0.5,) * 3, "std": (0.25,) * 3}


def stand_in(monkeypatch, runtime, opened=None, change=lambda logits: logits):
    """Makes a GPU runtime work, by running its graph on the CPU. `opened` gets each graph that it is given."""
    require, initialise, infer = runtime.require, runtime.__init__, runtime._infer
    cpu_initialise, cpu_infer = OnnxRuntime.__init__, OnnxRuntime._infer

    def on_gpu(own, graph, device, tuning=None):
        if device == CPU:
            return initialise(own, graph, device, tuning)
        if opened is not None:
            opened.append(graph.name)
        as_onnx = graph
        if graph.kind.format != "onnx":
            path = graph.file.unchecked_path.with_name("float.onnx")
            as_onnx = replace(graph, file=StoredFile(path, sha256_of(path)))
        own.inner = object.__new__(OnnxRuntime)
        cpu_initialise(own.inner, as_onnx, CPU)
        vars(own).update(vars(own.inner), device=device, graph=graph)
        return None

    monkeypatch.setattr(runtime, "require", lambda device: require(device) if device == CPU else None)
    monkeypatch.setattr(runtime, "__init__", on_gpu)
    monkeypatch.setattr(
        runtime,
        "_infer",
        lambda own, batch: infer(own, batch) if own.device == CPU else [*map(change, cpu_infer(own.inner, batch))],
    )


@pytest.fixture
def gpu_host(monkeypatch):
    """A GPU is reported, ONNX Runtime works on it, and neither TensorRT nor DALI is installed."""
    monkeypatch.setattr(machine, "cuda", lambda: machine.Cuda((machine.Gpu("A GPU", (8, 9), 2**33),), "13.0"))
    for module in ("tensorrt", "tensorrt_rtx", "nvidia.dali"):
        monkeypatch.setitem(sys.modules, module, None)
    stand_in(monkeypatch, OnnxRuntime)


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    path = tmp_path_factory.mktemp("val") / "val.npz"
    np.savez(path, images=leaves(120))
    return path


def exported(tmp_path, val, **flags):
    settings = [*QUICK, "gate.repair=false", "gate.agreement=0.5"]
    return Bundle.open(deploykit.export(tiny_model(), val=val, set=settings, out=tmp_path / "b", **flags)).manifest


@needs_no_gpu
@pytest.mark.usefixtures("gpu_host")
@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_gpu_host_without_tensorrt_gates_int8_in_int8_and_a_ruined_model_exits_3(cli, tmp_path, val, target):
    accuracy = exported(tmp_path, val, quant="ptq", target=target).accuracy
    assert (accuracy.graph, accuracy.precision, accuracy.device) == (target, "int8", "cpu")
    assert Predictor(tmp_path / "b").precision != "int8"  # which is what the gate must not take

    ruin = ("--bits", 2, "--set", "keep_ends=false", "--set", "gate.repair=false", "--set", QUICK[0])
    run = cli("export", "tests.support:tiny_model", "--quant", "ptq", "--target", target, "--val", val, *ruin)
    assert run.status == 3
    assert "The accuracy gate failed" in run.err


@needs_no_gpu
@pytest.mark.usefixtures("gpu_host")
@pytest.mark.parametrize(
    ("target", "runtime", "built"), [("cpu", "openvino", set()), ("gpu", "tensorrt-rtx", {"gpu", "half"})]
)
def test_a_tensorrt_host_gates_the_targets_graph_and_builds_only_float16_beside_it(
    tmp_path, val, monkeypatch, target, runtime, built
):
    stand_in(monkeypatch, TensorRtRtxRuntime, opened := [])
    manifest = exported(tmp_path, val, quant="ptq", target=target)
    assert (manifest.accuracy.graph, manifest.accuracy.runtime) == (target, runtime)
    assert manifest.speed.float_precision == {"cpu": "float32", "gpu": "float16"}[target]
    assert set(opened) == built


@needs_no_gpu
@pytest.mark.usefixtures("gpu_host")
def test_only_the_targets_gpu_engine_can_fail_an_export(tmp_path, val, monkeypatch):
    stand_in(monkeypatch, TorchScriptRuntime, change=np.negative)
    checks = exported(tmp_path, val, quant="fp16", target="gpu").checks
    assert [check.verdict for check in checks if "torchscript (cuda:0)" in check.stage] == ["warn"]

    def out_of_memory(*_):
        raise UnavailableError("it cannot build gpu.onnx")

    stand_in(monkeypatch, TensorRtRtxRuntime)
    monkeypatch.setattr(TensorRtRtxRuntime, "__init__", out_of_memory)
    with pytest.raises(GateError, match=r"on tensorrt-rtx \(cuda:0\).*cannot build gpu\.onnx"):
        exported(tmp_path, val, quant="fp16", target="gpu")


@needs_no_gpu
@pytest.mark.usefixtures("gpu_host")
@pytest.mark.parametrize(
    ("bundle", "precision"), [("int8_bundle", "float16"), ("fp16_bundle", "float16"), ("float_bundle", "float32")]
)
def test_without_tensorrt_auto_takes_torch_ahead_of_any_float32_engine(request, monkeypatch, bundle, precision):
    stand_in(monkeypatch, TorchRuntime)
    predictor = Predictor(request.getfixturevalue(bundle))
    assert (predictor.runtime, predictor.device, predictor.precision) == ("torch", "cuda:0", precision)


def test_with_an_old_onnx_runtime_the_gpus_integers_are_gated_as_torchscript(tmp_path, val, monkeypatch):
    monkeypatch.setattr(import_onnxruntime(), "__version__", "1.30.0")
    manifest = exported(tmp_path, val, quant="ptq", target="gpu", device="cpu")
    assert (manifest.accuracy.graph, manifest.accuracy.precision) == ("torchscript_int8", "int8")
    (check,) = [check for check in manifest.checks if "gpu graph (int8)" in check.stage]
    assert check.verdict == "skipped"
    assert "upgrade it to 1.32" in check.note


def test_float16_is_gated_in_float16_on_a_cpu(tmp_path, val):
    accuracy = exported(tmp_path, val, quant="fp16", device="cpu").accuracy
    assert (accuracy.graph, accuracy.precision, accuracy.verdict) == ("gpu", "float16", "pass")


@pytest.mark.parametrize(("lost", "decided"), [(0, "pass"), (2, "fail")])
def test_an_undecided_gate_says_how_many_inputs_would_decide(lost, decided):
    def gate_on(times):
        return kept_gate(([True] * (48 - lost) + [False] * lost) * times, [True] * 48 * times, GateLimits())

    enough = -(-gate_on(1).inputs_to_decide // 48)
    assert gate_on(1).verdict == "warn"
    assert gate_on(enough).verdict == decided
    assert gate_on(max(1, enough - 2)).verdict == "warn"
    assert agreement_gate([True], GateLimits()).inputs_to_decide > 10


def test_few_inputs_are_undecided_everywhere_and_exit_0(cli, tmp_path):
    np.savez("one.npz", images=leaves(1))
    run = cli("export", "tests.support:tiny_model", "--quant", "fp16", "--val", "one.npz")
    assert run.status == 0
    assert "eager model ->" in cli("export", "tests.support:tiny_model", "--verbose", "-o", "float").err
    assert "undecided: " in run.err
    assert "`deploykit review FOLDER --answers answers.csv`" in run.err
    assert "eager model ->" not in run.err
    report = (tmp_path / "bundle/report.html").read_text()
    assert "Undecided." in report
    assert "Passed." not in report
    assert json.loads(cli("verify", "--json").out)["accuracy"]["outcome"] == "undecided"
    assert "undecided" in cli("verify").out
    assert "undecided" in cli("inspect").out


def test_a_stored_gate_of_float_against_float_counts_as_not_measured(int8_bundle):
    manifest = Bundle.open(int8_bundle).manifest
    assert manifest.outcome_of(manifest.accuracy.model_copy(update={"precision": "float32"})) == "not measured"


def nearest_colour(root, names, order=None):
    """Writes a folder of one colour for each name. The model has its classes in `order`, or in ImageFolder's."""
    colours = dict(zip(names, np.random.default_rng(0).integers(20, 230, (len(names), 3)), strict=True))
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for shade in range(3):
            Image.new("RGB", (32, 32), tuple(colour + shade)).save(root / name / f"{shade}.png")
    centres = torch.tensor(np.array([colours[name] for name in order or datasets.ImageFolder(root).classes]))
    centres = (centres / 255 - 0.5) / 0.25
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, len(names)))
    model.load_state_dict({"2.weight": 2 * centres, "2.bias": -centres.square().sum(1)})
    return model


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("sorted_as_text", [True, False])
def test_numbered_folders_take_the_order_that_the_model_bears_out(tmp_path, caplog, first, sorted_as_text):
    names = [str(number) for number in range(first, first + 12)]
    model = nearest_colour(tmp_path / "digits", names, None if sorted_as_text else names)
    bundle = deploykit.export(model, val=tmp_path / "digits", out=tmp_path / "b", **SMALL)
    assert Bundle.open(bundle).manifest.accuracy.top1 == 1
    assert Predictor(bundle).predict(tmp_path / "digits/7/0.png").predictions[0].label == "7"
    assert ("sorted as text (0, 1, 10" in caplog.text) == sorted_as_text


def test_eval_says_when_the_other_order_would_fit(cli, tmp_path):
    deploykit.export(nearest_colour(tmp_path / "digits", [*map(str, range(12))]), **SMALL)
    assert (
        "scores 16.7%, but 100.0% if the class order is that of the numbers sorted as text" in cli("eval", "digits").err
    )


def test_a_float_model_near_chance_is_never_passed(tmp_path, caplog):
    model = nearest_colour(tmp_path / "val", list("abcd"), list("adbc"))
    flags = {"labels": list("abcd"), "quant": "fp16", "gate": {"kept": 0}}
    manifest = Bundle.open(deploykit.export(model, val=tmp_path / "val", out=tmp_path / "b", **flags, **SMALL)).manifest
    assert manifest.outcome_of(manifest.accuracy) == "undecided"
    for words in ("scores 25.0% on these 12 inputs, which is near chance", "class order", "preprocessing", "weights"):
        assert words in caplog.text
    assert "scores near chance" in (tmp_path / "b/report.html").read_text()


def odd_rows(tmp_path, **flags):
    bundle = deploykit.export(tiny_model(), val=tmp_path / "val", out=tmp_path / "b", device="cpu", **flags)
    return {check.stage.rpartition(", on ")[2]: check for check in Bundle.open(bundle).manifest.checks}


def test_transparent_and_deep_files_get_the_pixel_check(tmp_path):
    (tmp_path / "val").mkdir()
    scene = Image.fromarray(leaves(1)[0])
    scene.convert("L").convert("F").save(tmp_path / "val/float.tif")
    scene.putalpha(Image.linear_gradient("L").resize(scene.size))
    scene.save(tmp_path / "val/shape.png")
    rows = odd_rows(tmp_path)
    assert rows["transparent files"].verdict == "pass"
    assert rows["files of more than 8 bits"].verdict == "pass"

    Image.fromarray(leaves(1)[0, ..., 0].astype(np.uint16) * 257).save(tmp_path / "val/sixteen.png")
    rows = odd_rows(tmp_path)
    assert rows["files of more than 8 bits"].verdict == "warn"
    with Predictor(tmp_path / "b") as predictor:
        assert predictor.predict(scene).predictions == predictor.predict(scene.convert("RGB")).predictions


def test_transparent_parts_that_are_filled_otherwise_than_by_the_transform_fail_the_export(tmp_path):
    (tmp_path / "val").mkdir()
    Image.new("RGBA", (40, 40), (200, 30, 30, 100)).save(tmp_path / "val/shape.png")

    def on_black(image):
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")).convert("RGB")

    steps = [on_black, transforms.Resize(32), transforms.CenterCrop(32), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(SMALL["mean"], SMALL["std"])])
    with pytest.raises(GateError, match=r"on transparent files.*`alpha="):
        odd_rows(tmp_path, transform=transform, alpha="white", **SMALL)
    assert odd_rows(tmp_path, transform=transform, **SMALL)["transparent files"].verdict == "pass"
