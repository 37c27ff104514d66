import json
import shutil
from itertools import groupby

import numpy as np
import pytest

from deploykit import GateError, Predictor
from deploykit.common.bundle.measurements import GateLimits
from deploykit.runtime.engines import self_check
from deploykit.runtime.engines.openvino import OpenVinoRuntime
from tests.support import agreement_gate, kept_gate, leaves, need


def pairs(both, gained, lost):
    return [True] * (both + gained) + [False] * lost, [True] * both + [False] * gained + [True] * lost


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ((4000, 30, 35), "pass"),
        ((400, 3, 5), "warn"),
        ((48, 0, 0), "warn"),
        ((1, 0, 0), "warn"),
        ((400, 3, 9), "warn"),
        ((8000, 60, 180), "fail"),
        ((40, 0, 1), "warn"),
        ((40, 0, 6), "fail"),
    ],
)
def test_the_gate_passes_or_fails_only_when_the_interval_shows_it(counts, verdict):
    assert kept_gate(*pairs(*counts), GateLimits()).verdict == verdict


def test_the_paired_interval_covers_the_truth_about_95_times_in_100():
    draws = np.random.default_rng(1).multinomial(500, [0.78, 0.01, 0.02, 0.19], 200)
    intervals = np.array([kept_gate(*pairs(*draw[:3]), GateLimits()).interval for draw in draws])
    assert 0.91 <= ((intervals[:, 0] < 0.79 / 0.80) & (intervals[:, 1] > 0.79 / 0.80)).mean() <= 0.99


def test_agreement_has_jeffreys_interval():
    gate = agreement_gate([True] * 81 + [False] * 182, GateLimits())
    assert gate.interval == pytest.approx((0.2545, 0.3656), abs=2e-3)  # quantiles of Beta(81.5, 182.5)


def test_verify_runs_what_it_can_and_shows_the_rest_as_stored(cli, int8_bundle, photos):
    need("nvidia.dali", "dali")
    run = cli("verify", photos, "-b", int8_bundle, "--json", "--device", "cpu")
    result = json.loads(run.out)
    assert (run.status, result["passed"], result["accuracy"]["count"]) == (0, True, 30)
    assert [row["stage"] for row in result["stages"] if row["stored"]] == [
        "eager model -> torchscript graph (float32) on torch",
        "eager model -> torchscript graph (float32) on torchscript",
        "float -> simulation for the CPU",
        "float -> simulation for the GPU",
        "simulation -> torchscript_int8 graph (int8) on torchscript",
    ]
    kinds = [kind for kind, _ in groupby(row["kind"] for row in result["stages"])]
    assert kinds == ["front end", "float engine", "simulation", "int8 engine"]
    assert "cpu front end -> dali front end, on your files" in run.out
    assert "cpu graph on onnxruntime -> cpu graph (int8) on openvino, on your files" in run.out
    assert "accuracy (stored at export)" in cli("verify", "-b", int8_bundle).out


def test_arrays_are_not_compared_with_a_front_end_that_would_only_hand_them_back(cli, float_bundle):
    need("nvidia.dali", "dali")
    np.savez("val.npz", images=leaves(2))
    run = cli("verify", "val.npz", "-b", float_bundle, "--device", "cpu")
    assert run.status == 0
    assert "go through the CPU front end" not in run.err
    assert "cpu front end -> dali front end" not in run.out


def test_verify_fails_a_bundle_whose_resize_was_edited(cli, own_bundle):
    manifest = json.loads((own_bundle / "manifest.json").read_text())
    manifest["preprocessing"]["resize"] = [40, 40]
    (own_bundle / "manifest.json").write_text(json.dumps(manifest))
    run = cli("verify", "-b", own_bundle, "--json")
    assert (run.status, json.loads(run.out)["stages"][0]["verdict"]) == (3, "fail")


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path / "cache"))


@pytest.mark.usefixtures("new_machine")
def test_the_probes_are_replayed_once_for_each_runtime_and_kind_of_hardware(int8_bundle, tmp_path, monkeypatch):
    replays, replay = [], self_check.replay
    monkeypatch.setattr(
        self_check, "replay", lambda *arguments: replays.append(arguments[-1].name.split()[-1]) or replay(*arguments)
    )
    moved = shutil.copytree(int8_bundle, tmp_path / "moved")
    for bundle, runtime in ((int8_bundle, "openvino"), (moved, "openvino"), (moved, "onnxruntime")):
        Predictor(bundle, runtime=runtime, device="cpu").close()
    monkeypatch.setattr(self_check, "hardware", lambda _: "another CPU")
    Predictor(moved, runtime="openvino").close()
    assert replays == ["openvino", "onnxruntime", "openvino"]


@pytest.mark.usefixtures("new_machine")
def test_on_a_mismatch_auto_moves_on_and_a_named_runtime_refuses_until_verify_clears_it(
    int8_bundle, monkeypatch, caplog, cli
):
    with monkeypatch.context() as broken:
        infer = OpenVinoRuntime._infer
        broken.setattr(OpenVinoRuntime, "_infer", lambda own, batch: [infer(own, batch)[0] / 2])
        with Predictor(int8_bundle, device="cpu") as predictor:
            assert (predictor.runtime, predictor.precision) == ("onnxruntime", "int8")
    assert "Passed over: openvino gives wrong answers" in caplog.text
    with pytest.raises(GateError, match="openvino gives wrong answers"):
        Predictor(int8_bundle, runtime="openvino")
    assert cli("verify", "-b", int8_bundle).status == 0
    assert Predictor(int8_bundle, device="cpu").runtime == "openvino"


def test_eval_gives_each_class_and_the_commonest_confusions(cli, float_bundle, photos, tmp_path):
    with Predictor(float_bundle) as predictor:
        answer = predictor.predict(photos / "00.jpg").predictions[0].index
    wrong = (answer + 1) % 10
    (tmp_path / "list.txt").write_text("".join(f"{photos / '00.jpg'} {label}\n" for label in (answer, wrong, wrong)))
    result = json.loads(cli("eval", "list.txt", "-b", float_bundle, "--by-class", "--confusions", 3, "--json").out)
    assert [(row["index"], row["count"], row["top1"]) for row in result["classes"]] == [(wrong, 2, 0), (answer, 1, 1)]
    assert [(row["index"], row["predicted_index"], row["count"]) for row in result["confusions"]] == [
        (wrong, answer, 2)
    ]
