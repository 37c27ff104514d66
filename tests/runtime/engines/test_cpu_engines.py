import sys
from collections import Counter

import numpy as np
import onnx
import pytest

from deploykit import Predictor, UnavailableError, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.libraries import import_onnxruntime, openvino_core
from deploykit.common.host.machine import CPU, Device
from deploykit.errors import first_line
from deploykit.runtime.engines import onnxruntime as runtime_file
from deploykit.runtime.engines.registry import open_runtime
from tests.support import leaves, run_python


def test_onnx_runtime_uses_integer_kernels_throughout(resnet18_pact, tmp_path):
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(resnet18_pact / "cpu.onnx", options, ["CPUExecutionProvider"])
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QGemm"]) == (20, 8, 1)


def test_openvino_uses_integer_kernels_throughout(resnet18_pact):
    compiled = open_runtime(Bundle.open(resnet18_pact), "openvino").compiled
    kernels = [op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()]
    layers = [info for info in kernels if info["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    assert [info["runtimePrecision"].astype(str) for info in layers] == ["u8"] * 21


def test_int8_passes_its_checks_without_vnni(resnet18_pact):
    script = (
        "import sys, numpy; from deploykit import Predictor; from deploykit.common.core.outputs import relative_error\n"
        "probes = numpy.load(sys.argv[1] + '/probes.npz')\n"
        "logits = Predictor(sys.argv[1], runtime='openvino').logits(probes['pixels'])\n"
        "print(relative_error({'logits': logits}, {'logits': probes['cpu']}))"
    )
    # Weights of 8 bits saturate there, which gives an error of about 0.5.
    assert float(run_python("-c", script, resnet18_pact, ONEDNN_MAX_CPU_ISA="AVX2").stdout) < 0.15


def test_the_model_that_tries_a_provider_out_is_valid():
    assert runtime_file._session(runtime_file._IDENTITY, CPU).run(None, {"x": [2.0]})[0].tolist() == [2.0]


def test_openvino_has_run_once_before_any_thread_gets_it(int8_bundle):
    """Two threads that make its first call together can deadlock."""
    assert open_runtime(Bundle.open(int8_bundle), "openvino")._for_one._idle.qsize() == 1


def test_a_signal_is_survived_after_engines_were_closed_oldest_first(float_bundle):
    script = (
        "import gc, signal, sys; from deploykit import Predictor\n"
        "for predictor in [Predictor(sys.argv[1], runtime='openvino') for _ in range(3)]:\n"
        "    predictor.close()\n"
        "    gc.collect()\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print('handled'))\n"
        "signal.raise_signal(signal.SIGUSR1)"
    )
    run = run_python("-c", script, float_bundle)
    assert (run.returncode, run.stdout) == (0, "handled\n")


def test_an_openvino_error_gives_its_cause_and_not_its_place_in_the_source(float_bundle):
    model = (core := openvino_core()).read_model(float_bundle / "float.onnx")
    with pytest.raises(RuntimeError, match=r"^Exception from") as raised:
        core.compile_model(model, "CPU", {"NO_SUCH_SETTING": 1})
    assert "NO_SUCH_SETTING" in first_line(raised.value)


def test_auto_moves_on_with_a_notice_and_a_named_runtime_refuses(int8_bundle, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with Predictor(int8_bundle, device="cpu") as predictor:
        assert (predictor.runtime, predictor.precision) == ("onnxruntime", "int8")
    assert "openvino cannot run" in caplog.text
    with pytest.raises(UnavailableError, match="pip install openvino"):
        Predictor(int8_bundle, runtime="openvino")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"runtime": "torch", "precision": "int8"}, UnavailableError, "in float32, not in int8"),
        ({"runtime": "openvino", "device": "cuda:0"}, UnavailableError, "does not run on cuda:0"),
        ({"runtime": "openvion"}, UsageError, "did you mean 'openvino'"),
        ({"device": "gpu"}, UsageError, "Unknown device 'gpu'"),
        ({"precision": "int4"}, UsageError, "Unknown precision 'int4'"),
    ],
)
def test_what_cannot_be_had_is_refused(int8_bundle, options, error, message):
    with pytest.raises(error, match=message):
        Predictor(int8_bundle, **options)


def test_onnx_runtime_pads_a_gpus_batches_to_a_few_sizes(float_bundle):
    """Its CPU session stands in for the CUDA provider."""
    engine = open_runtime(Bundle.open(float_bundle), "onnxruntime", "cpu")
    expected, sizes, run = engine.run(leaves(3))["logits"], [], engine._run
    engine.device, engine._run = Device("cuda"), lambda batch, names: sizes.append(len(batch)) or run(batch, names)
    np.testing.assert_allclose(engine.run(leaves(3))["logits"], expected, atol=1e-4)
    assert sizes == [4]
