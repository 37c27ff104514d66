"""`auto` takes the fastest precision that the export found to keep the accuracy."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import deploykit
from deploykit import GateError, Predictor, UsageError
from deploykit.common.bundle.graphs import ONNX_BFLOAT16
from deploykit.common.bundle.measurements import GateLimits
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.libraries import openvino_core
from deploykit.common.host.machine import has_bfloat16
from deploykit.compiler.export import precisions, repair
from deploykit.runtime.checks import gate
from deploykit.runtime.engines import fastest, openvino, self_check
from deploykit.runtime.engines.openvino_rewrites import transpose_last
from deploykit.runtime.engines.registry import open_runtime
from tests.support import QUICK, agreement_gate, leaves, logit_error, run_python, tiny_model

MIN_SPEEDUP = fastest._MIN_SPEEDUP  # read before conftest.py lifts it
HAS_BFLOAT16 = has_bfloat16()
FASTER = "bfloat16" if HAS_BFLOAT16 else "float32"


def pretend_rates(monkeypatch, **rates):
    """No test may depend on a timing. Returns the labels that were timed."""
    timed = []

    def rates_in_turns(engines, _):
        timed.extend(engine.graph.kind.label for engine in engines)
        return [rates.get(engine.graph.kind.label, 100) for engine in engines]

    for module in (fastest, precisions):
        monkeypatch.setattr(module, "rates_in_turns", rates_in_turns)
    monkeypatch.setattr(fastest, "_MIN_SPEEDUP", MIN_SPEEDUP)
    monkeypatch.setattr(precisions, "_TRIFLING_SECONDS", 0)
    return timed


@pytest.fixture(scope="module")
def slow_int8(tmp_path_factory, photos):
    with pytest.MonkeyPatch.context() as patch:
        pretend_rates(patch, bfloat16=300, float32=200)
        out = tmp_path_factory.mktemp("slow") / "bundle"
        return deploykit.export(tiny_model(), quant="ptq", data=photos, device="cpu", out=out)


def test_the_export_lists_what_holds_and_reports_the_accuracy_of_what_answers(slow_int8):
    manifest = Bundle.open(slow_int8).manifest
    assert manifest.precisions["cpu"] == (*["bfloat16"] * HAS_BFLOAT16, "float32", "int8")
    assert Predictor(slow_int8, device="cpu").precision == FASTER
    assert Predictor(slow_int8, device="cpu", precision="int8").precision == "int8"
    assert manifest.accuracy.precision == ("bfloat16" if HAS_BFLOAT16 else "int8")
    assert deploykit.verify(slow_int8, device="cpu")


def test_bfloat16_between_int8_layers_is_named_wherever_it_was_measured(tmp_path, photos, monkeypatch):
    pretend_rates(monkeypatch, **{"int8+bfloat16": 300, "int8": 200})
    bundle = deploykit.export(tiny_model(), quant="ptq", data=photos, device="cpu", keep=0.9, out=tmp_path / "b")
    manifest, label = Bundle.open(bundle).manifest, "int8+bfloat16" if HAS_BFLOAT16 else "int8"
    assert manifest.precisions["cpu"][0] == label
    assert str(manifest.speed).startswith(f"{label} runs at")
    assert f"in {label} on openvino" in str(manifest.accuracy)
    assert f"in {label} on openvino." in (bundle / "report.html").read_text()


def test_an_int8_that_has_not_passed_must_be_clearly_faster_than_bfloat16(tmp_path, photos, monkeypatch):
    pretend_rates(monkeypatch, int8=204, bfloat16=200)
    bundle = deploykit.export(tiny_model(), quant="ptq", data=photos, device="cpu", out=tmp_path / "b")
    manifest = Bundle.open(bundle).manifest
    assert manifest.precisions["cpu"] == (*["bfloat16"] * HAS_BFLOAT16, "int8", "float32")


def test_another_machine_times_them_once(slow_int8, tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(fastest, "hardware", lambda _: "another CPU")
    timed = pretend_rates(monkeypatch, int8=500)
    assert [Predictor(slow_int8, device="cpu").precision for _ in range(2)] == ["int8", "int8"]
    assert timed.count("int8") == 1


def test_a_cpu_without_bfloat16_never_takes_it(slow_int8):
    script = (
        "import sys, deploykit; print(deploykit.Predictor(sys.argv[1], device='cpu').precision, flush=True)\n"
        "deploykit.Predictor(sys.argv[1], device='cpu', precision='bfloat16')"
    )
    run = run_python("-c", script, slow_int8, ONEDNN_MAX_CPU_ISA="AVX2")
    assert run.stdout in ("int8\n", "float32\n")
    assert "this CPU has no bfloat16" in run.stderr


def test_a_float_bundle_stays_float32_unless_bfloat16_is_named(float_bundle, caplog):
    assert Predictor(float_bundle, device="cpu").precision == "float32"
    assert not Bundle.open(float_bundle).manifest.offers(ONNX_BFLOAT16)
    if HAS_BFLOAT16:
        exact, rough = (Predictor(float_bundle, device="cpu", precision=each) for each in ("float32", "bfloat16"))
        assert 1e-4 < logit_error(rough.logits(leaves(4)), exact.logits(leaves(4))) < 0.1
        assert "has not shown that bfloat16 keeps the accuracy" in caplog.text


def test_pack_keeps_what_may_be_chosen_or_only_what_is_named(slow_int8, tmp_path):
    def files(**options):
        packed = deploykit.pack(slow_int8, tmp_path / "packed", **options)
        assert Predictor(packed.path, device="cpu").precision == packed.precision
        return packed.precision, {path.name for path in packed.path.glob("*.onnx")}

    assert files() == (FASTER, {"cpu.onnx", "float.onnx"})
    assert files(precision="int8") == ("int8", {"cpu.onnx"})
    with pytest.raises(UsageError, match="and not 'float16'"):
        files(precision="float16")


class Drowned(nn.Module):
    """An offset so large that neither int8 nor bfloat16 can hold the image beside it."""

    def __init__(self):
        super().__init__()
        self.body, self.offset, self.back = tiny_model(), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        for layer, bias in ((self.offset, 2000), (self.back, -2000)):
            layer.weight.data, layer.bias.data = torch.eye(3)[..., None, None], torch.full((3,), float(bias))
        self.pretrained_cfg = self.body.pretrained_cfg

    def forward(self, x):
        return self.body(self.back(self.offset(x).relu()))


def test_where_nothing_cheaper_holds_float32_answers_and_export_says_so(tmp_path, photos, monkeypatch, caplog):
    monkeypatch.setattr(repair, "cheapest", lambda *_: None)
    flags = {"quant": "ptq", "data": photos, "device": "cpu", "keep_float": "body", "out": tmp_path / "b", "set": QUICK}
    monkeypatch.setattr("deploykit.compiler.quant.procedure.cheap_and_sensitive", lambda *_: [])
    manifest = Bundle.open(deploykit.export(Drowned(), **flags)).manifest
    assert manifest.precisions == {"cpu": ("float32",), "gpu": ("float32",)}
    assert "So float32 answers" in caplog.text
    assert Predictor(tmp_path / "b", device="cpu").precision == "float32"
    assert deploykit.pack(tmp_path / "b", tmp_path / "gpu", target="gpu").precision == "float32"
    with pytest.raises(GateError, match="accuracy gate failed"):
        deploykit.export(Drowned(), **flags, strict=True)


def test_a_failed_gate_vouches_for_no_other_graph(tmp_path, photos, monkeypatch):
    """Here both graphs are near float, and the gate fails all the same."""
    failed = agreement_gate([False] * 20, GateLimits(agreement=0.9))
    monkeypatch.setattr(gate, "against_float", lambda *_: [failed])
    monkeypatch.setattr(repair, "cheapest", lambda *_: None)
    out = deploykit.export(tiny_model(), quant="ptq", data=photos, device="cpu", out=tmp_path / "b")
    assert Bundle.open(out).manifest.precisions == {"cpu": ("float32",), "gpu": ("float32",)}


def test_a_strict_export_does_not_hide_an_undecided_int8_behind_a_faster_precision(tmp_path, photos, monkeypatch):
    pretend_rates(monkeypatch, bfloat16=300, float32=200)
    with pytest.raises(GateError, match="undecided"):
        deploykit.export(tiny_model(), quant="ptq", data=photos, device="cpu", strict=True, out=tmp_path / "b")
    assert "int8 on openvino" in next(tmp_path.glob("*.html")).read_text()


def test_verify_measures_every_precision_that_may_answer(slow_int8, photos, tmp_path):
    manifest = shutil.copytree(slow_int8, tmp_path / "b") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"precisions": {"cpu": ["float32", "int8"]}}))
    assert deploykit.verify(manifest.parent, photos, device="cpu").accuracy.precision == "int8"


def test_one_precision_of_a_file_does_not_pass_the_self_check_for_another(slow_int8):
    bundle = Bundle.open(slow_int8)
    engine = open_runtime(bundle, "openvino", precision="float32")
    of_float32 = self_check._record(bundle, engine)
    engine.graph = bundle.find_graph(ONNX_BFLOAT16)
    assert self_check._record(bundle, engine) != of_float32


def test_a_bundle_of_an_earlier_release_still_answers_in_int8(slow_int8, tmp_path):
    manifest = shutil.copytree(slow_int8, tmp_path / "old") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"precisions": {}}))
    assert Predictor(manifest.parent, device="cpu").precision == "int8"


@pytest.mark.parametrize("graph", ["float.onnx", "cpu.onnx"])
def test_transposing_last_changes_no_answer_and_leaves_no_transpose_to_run(int8_bundle, graph):
    core, answers = openvino_core(), []
    for moves in (False, True):
        model = core.read_model(int8_bundle / graph)
        model.reshape([2, 32, 32, 3])
        if moves:
            transpose_last(model)
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        kinds = {each.get_rt_info()["layerType"].astype(str) for each in compiled.get_runtime_model().get_ops()}
        assert ("Transpose" in kinds) != moves
        answers.append(compiled(leaves(2))[0])
    assert logit_error(*answers) < 0.01


def test_an_answer_is_the_same_alone_and_under_load(int8_bundle):
    engine, pixels = open_runtime(Bundle.open(int8_bundle), "openvino", precision="int8"), leaves(8)
    alone = np.concatenate([engine.run(row[None])["logits"] for row in pixels])
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(engine.run, [pixels] * 8):
            np.testing.assert_allclose(outputs["logits"], alone, atol=1e-4)


def test_a_batch_that_would_answer_otherwise_is_not_used(int8_bundle, monkeypatch):
    finish = openvino._StaticModel.finish

    def rounding_otherwise(model, request, rows):
        return [output + (model.batch_size > 1) for output in finish(model, request, rows)]

    monkeypatch.setattr(openvino._StaticModel, "finish", rounding_otherwise)
    engine = open_runtime(Bundle.open(int8_bundle), "openvino", precision="int8")
    np.testing.assert_allclose(engine.run(leaves(4))["logits"][:1], engine.run(leaves(1))["logits"], atol=1e-4)
