"""Builds real engines with TensorRT for RTX, which needs no GPU. Nothing here runs one."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch

import deploykit
from deploykit import Predictor, UnavailableError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import DevicePixels, InputSpec
from deploykit.common.host import machine
from deploykit.common.host.machine import Device
from deploykit.runtime.engines.tensorrt import TensorRtRtxRuntime
from deploykit.runtime.engines.tensorrt_build import build_engine
from tests.support import QUICK, SPEC, need, run_python, settled


@pytest.fixture(autouse=True)
def trt(tmp_path, monkeypatch):
    need("tensorrt_rtx", "tensorrt-rtx")
    monkeypatch.setenv("DEPLOYKIT_CACHE", str(tmp_path / "cache"))
    return __import__("tensorrt_rtx")


def compiled_layers(cli, bundle, *options):
    run = cli("compile", "-b", bundle, "--runtime", "tensorrt-rtx", *options)
    assert run.status == 0, run.err
    assert "TensorRT:" not in run.err  # how its warnings are passed on
    return run.out.splitlines()[-1].removeprefix("layers").strip()


def test_resnet18_builds_in_int8_and_float_without_a_warning(cli, resnet18_pact):
    assert compiled_layers(cli, resnet18_pact) == "21 in int8"
    assert compiled_layers(cli, resnet18_pact, "--precision", "float32") == "21 in float32"


def test_resnet18_builds_in_fp16_without_a_warning(cli, tmp_path):
    assert compiled_layers(cli, deploykit.export("resnet18.a1_in1k", quant="fp16"), "-o", "a.plan") == "21 in float16"
    assert 22e6 < (tmp_path / "a.plan").stat().st_size < 30e6  # 11.7 million weights of two bytes


@pytest.mark.parametrize(
    ("name", "arguments", "layers"),
    [
        # The head, and the two layers around the first block's eight channels, are too narrow for int8.
        ("mobilenetv2_050", {"depth_multiplier": 0.25}, "3 in float16, 20 in int8"),
        # So is this head. The two products of each block's attention have no weights, and stay in float16 too.
        ("vit_tiny_patch16_224", {"img_size": 64, "depth": 2}, "5 in float16, 9 in int8"),
    ],
)
def test_other_families_build_in_int8_without_a_warning(cli, name, arguments, layers):
    torch.manual_seed(0)
    model = settled(timm.create_model(name, num_classes=10, **arguments), InputSpec(height=64, width=64))
    assert (
        compiled_layers(cli, deploykit.export(model, quant="ptq", target="gpu", input_size=64, keep=0, set=QUICK))
        == layers
    )


def test_tensorrts_warnings_are_passed_on(trt, int8_bundle, tmp_path, caplog):
    build_engine(trt, int8_bundle / "gpu.onnx", SPEC, None)
    assert "TensorRT:" not in caplog.text
    model = onnx.load(int8_bundle / "gpu.onnx")
    for tensor in model.graph.initializer:
        if tensor.name.endswith("/scale"):
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f2"), tensor.name))
    onnx.save(model, tmp_path / "half-scales.onnx")
    build_engine(trt, tmp_path / "half-scales.onnx", SPEC, None)
    assert "scales to fp32" in caplog.text


def test_a_parser_error_names_the_node(trt, int8_bundle):
    with pytest.raises(UnavailableError, match=r"cannot read cpu.onnx at the node '\S+quantize' \(\w+Linear\)"):
        build_engine(trt, int8_bundle / "cpu.onnx", SPEC, None)


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")  # RTX has the calls, and times nothing
def test_the_timing_cache_is_written_and_a_damaged_one_does_not_stop_a_build(trt, float_bundle, tmp_path):
    for _ in range(2):
        assert build_engine(trt, float_bundle / "float.onnx", SPEC, tmp_path / "timings").layers == {"float32": 7}
        assert (tmp_path / "timings").read_bytes() != b"damaged"
        (tmp_path / "timings").write_bytes(b"damaged")


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_a_timing_cache_that_cannot_be_written_does_not_cost_the_engine(trt, float_bundle, tmp_path):
    (tmp_path / "timings").mkdir()
    assert build_engine(trt, float_bundle / "float.onnx", SPEC, tmp_path / "timings").layers == {"float32": 7}


def test_racing_processes_build_once(int8_bundle):
    command = [sys.executable, "-m", "deploykit", "compile", "-b", int8_bundle, "--runtime", "tensorrt-rtx"]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    outputs = [racer.communicate(timeout=300) for racer in racers]
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    assert sum("Building" in err for _, err in outputs) == 1
    assert len({out for out, _ in outputs}) == 1


def test_a_damaged_or_stale_engine_is_rebuilt_with_a_notice(cli, trt, int8_bundle, monkeypatch):
    arguments = ["compile", "-b", int8_bundle, "--runtime", "tensorrt-rtx"]
    assert "Building" in cli(*arguments).err
    assert cli(*arguments).err == ""
    path = TensorRtRtxRuntime.engine_key(Bundle.open(int8_bundle).graph("gpu"), Device("cuda")).path
    path.write_bytes(path.read_bytes()[:-100])
    assert "is damaged, so it is rebuilt" in cli(*arguments).err
    built_with = trt.__version__
    monkeypatch.setattr(trt, "__version__", "99.0")
    assert f"is for tensorrt-rtx {built_with} on any RTX GPU" in cli(*arguments).err


def test_a_cache_that_cannot_be_written_costs_only_the_caching(cli, int8_bundle, tmp_path):
    (tmp_path / "cache").touch()
    run = cli("compile", "-b", int8_bundle, "--runtime", "tensorrt-rtx", "-o", "a.plan")
    assert (run.status, "is not kept" in run.err, (tmp_path / "a.plan").exists()) == (0, True, True)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--runtime", "onnxruntime"], 2, "needs no build"),
        (["--runtime", "tensorrt-rtx", "--precision", "float16"], 1, "in int8 or float32, not in float16"),
    ],
)
def test_compile_refuses_what_it_cannot_build(cli, int8_bundle, options, status, message):
    run = cli("compile", "-b", int8_bundle, *options)
    assert (run.status, message in run.err) == (status, True)


def test_a_batch_on_the_device_is_split_by_moving_its_pointer():
    host = np.arange(5 * 12, dtype=np.uint8).reshape(5, 2, 2, 3)
    part = DevicePixels(1000, host.shape, lambda: host)[4:8]
    assert (part.pointer, part.shape) == (1000 + 4 * 12, (1, 2, 2, 3))
    assert np.array_equal(part.to_host(), host[4:])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_selecting_a_gpu_that_is_not_there_is_an_error(int8_bundle):
    from deploykit.runtime.engines.tensorrt_runner import select_gpu

    with pytest.raises(UnavailableError, match="cudaSetDevice fails with cudaError"):
        select_gpu(0)
    with pytest.raises(UnavailableError, match="tensorrt-rtx cannot run on cuda:0: no NVIDIA driver"):
        Predictor(int8_bundle, runtime="tensorrt-rtx")


def test_opening_the_runtime_imports_no_torch():
    script = "import sys, deploykit.runtime.engines.tensorrt_runner, deploykit.predictor; print('torch' in sys.modules)"
    assert run_python("-c", script, cwd=Path(__file__).parents[3]).stdout == "False\n"


@pytest.mark.parametrize(
    ("capability", "usable"), [((7, 5), False), ((8, 6), True), ((9, 0), False), ((10, 0), False), ((12, 1), True)]
)
def test_a_gpu_that_the_engines_do_not_cover_is_refused_before_any_build(monkeypatch, capability, usable):
    monkeypatch.setattr(machine, "cuda", lambda: machine.Cuda((machine.Gpu("A GPU", capability, 2**33),), "13.0"))
    with nullcontext() if usable else pytest.raises(UnavailableError, match='use `runtime="tensorrt"`'):
        TensorRtRtxRuntime.require(Device("cuda"))
