"""What happens where a GPU is missing, or is reported but does not work."""

import json

import pytest
import torch

from deploykit import Predictor, UnavailableError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host import machine
from deploykit.runtime.bench.doctor import clashes
from deploykit.runtime.engines.torch_modules import load_program
from tests.support import leaves, logit_error, need, photo

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
GPU_RUNTIMES = ["tensorrt", "tensorrt-rtx", "torch-tensorrt", "torch", "onnxruntime", "torchscript"]


@pytest.fixture
def broken_gpu(monkeypatch):
    """The driver is said to list a GPU. Every library is real, and fails as it does when CUDA does not work."""
    monkeypatch.setattr(machine, "cuda", lambda: machine.Cuda((machine.Gpu("A GPU", (8, 9), 2**33),), "13.0"))


@pytest.mark.parametrize("runtime", ["auto", *GPU_RUNTIMES])
def test_asking_for_a_gpu_without_one_is_an_error_with_a_remedy(cli, fp16_bundle, photos, runtime):
    run = cli("predict", photos / "00.jpg", "-b", fp16_bundle, "--runtime", runtime, "--device", "cuda:0")
    assert (run.status, run.out) == (1, "")
    assert "deploykit doctor" in run.err or "pip install" in run.err


@pytest.mark.usefixtures("broken_gpu")
@pytest.mark.parametrize("runtime", GPU_RUNTIMES)
def test_a_named_runtime_never_falls_back_to_the_cpu(fp16_bundle, runtime):
    with pytest.raises(UnavailableError, match=f"{runtime} cannot run on cuda:0"):
        Predictor(fp16_bundle, runtime=runtime)


@pytest.mark.usefixtures("broken_gpu")
def test_auto_says_what_it_passed_over(fp16_bundle, caplog):
    with Predictor(fp16_bundle) as predictor:
        assert (predictor.runtime, predictor.device, predictor.frontend) == ("openvino", "cpu", "cpu")
    assert [name for name in GPU_RUNTIMES if f"Passed over: {name} cannot run on cuda:0" in caplog.text] == GPU_RUNTIMES
    assert "has no float16, so float32 answers" in caplog.text


@pytest.mark.parametrize(
    ("runtime", "precision", "message"),
    [("onnxruntime", "int8", "in float32, not in int8"), ("torch-tensorrt", "auto", 'export it with `target="gpu"`')],
)
def test_a_precision_or_graph_that_is_lacking_is_refused(int8_bundle, runtime, precision, message):
    with pytest.raises(UnavailableError, match=message):
        Predictor(int8_bundle, runtime=runtime, device="cuda:0", precision=precision)


def test_the_stored_program_computes_the_model_in_float16(fp16_bundle):
    program = load_program(Bundle.open(fp16_bundle).graph("program"), "cpu").module()
    with Predictor(fp16_bundle) as predictor:
        for count in (1, 3):
            logits = program(torch.tensor(leaves(count))).detach()
            assert logit_error(logits.numpy(), predictor.logits(leaves(count))) < 0.02
    assert {tensor.dtype for tensor in program.state_dict().values()} == {torch.float16}


def test_doctor_gives_each_part_a_verdict_a_reason_and_a_command(cli):
    parts = {(part["name"], part["device"]): part for part in json.loads(cli("doctor", "--json").out)["parts"]}
    assert parts["openvino", "cpu"]["usable"]
    for name in (*GPU_RUNTIMES, "dali"):
        part = parts[name, "cuda:0"]
        assert (part["usable"], bool(part["reason"]), "pip install" in part["install"]) == (False, True, True)
    assert "No packages clash." in cli("doctor").out


def test_packages_that_overwrite_each_other_are_found():
    (clash,) = clashes(["onnxruntime", "onnxruntime_gpu", "onnxruntime-extensions", "nvidia-dali-cuda120", "Pillow"])
    assert clash.startswith("onnxruntime and onnxruntime-gpu overwrite each other")


@pytest.mark.parametrize(
    ("version", "capability", "remedy"), [("12.4", (8, 9), "driver 580 or newer"), ("13.0", (7, 0), "capability 7.5")]
)
def test_an_old_driver_or_gpu_is_refused_with_the_remedy(cli, fp16_bundle, monkeypatch, version, capability, remedy):
    need("tensorrt_rtx", "tensorrt-rtx")
    monkeypatch.setattr(machine, "cuda", lambda: machine.Cuda((machine.Gpu("A GPU", capability, 2**33),), version))
    parts = {(part["name"], part["device"]): part for part in json.loads(cli("doctor", "--json").out)["parts"]}
    for name in ("tensorrt-rtx", "onnxruntime"):
        assert remedy in parts[name, "cuda:0"]["reason"]
        with pytest.raises(UnavailableError, match=remedy):
            Predictor(fp16_bundle, runtime=name)
    run = cli("predict", "-b", fp16_bundle, photo().filename)
    assert "on openvino (cpu)" in run.err
    assert remedy in run.err
