"""What the quantizer does differently for a GPU, and the quantized network as TorchScript."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import deploykit
from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.libraries import import_torchscript
from deploykit.compiler.quant.pact import Quantizer
from tests.support import QUICK, calibrated, leaves, logit_error, run_python, simulate, tiny_model


@pytest.mark.parametrize("bits", [2, 8])
@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("signed", [False, True])
def test_thresholds_that_stay_on_the_device_give_the_same_values_and_gradients(signed, target, bits):
    results = []
    for forward in (Quantizer.forward, Quantizer.forward_on_device):
        quantizer = Quantizer("x", signed, bits=bits)
        quantizer.set_thresholds(-0.7, 1.3)
        x = torch.cat([torch.linspace(-2, 2, 999), torch.tensor([-0.7, 0, 1.3])]).requires_grad_()
        y = forward(quantizer, x, target)
        y.backward(torch.linspace(1, 2, len(x)))
        results.append((y, x.grad, quantizer.low.grad, quantizer.high.grad))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_training_pass_never_reads_a_number_from_the_device(target):
    """A tensor on the meta device has no values, so any such read raises."""
    simulation = copy.deepcopy(calibrated(tiny_model())).train()
    simulation.move(torch.device("meta"))
    with simulation.simulating(target):
        simulation(torch.tensor(leaves(2))).sum().backward()
    assert simulation.quantizers[0].high.grad.is_meta


def with_narrow_layers():
    convolutions = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 32, 1)]
    return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 16), nn.Linear(16, 15))


def test_narrow_layers_but_for_the_stem_stay_in_float_on_a_gpu_only():
    simulation = simulate(with_narrow_layers())
    assert simulation.float_layers("gpu") == {"1", "7"}
    assert simulation.float_layers("cpu") == set()


def test_a_narrow_layer_of_few_bits_stays_quantized():
    assert simulate(with_narrow_layers(), bits=4).float_layers("gpu") == {"7"}


def test_the_gpu_graph_has_the_narrow_head_in_float16(int8_bundle):
    gpu, cpu = (
        {each.name for each in onnx.load(int8_bundle / name).graph.initializer} for name in ("gpu.onnx", "cpu.onnx")
    )
    assert "fc/weight/codes" in cpu - gpu


def test_the_trained_network_is_offered_as_torchscript_and_checked_as_a_stage(int8_bundle):
    (check,) = [
        check
        for check in Bundle.open(int8_bundle).manifest.checks
        if check.stage == "simulation -> torchscript_int8 graph (int8) on torchscript"
    ]
    assert check.verdict == "pass"
    assert check.error < 0.02
    with (int8_bundle / "torchscript_int8.pt").open("rb") as file:
        code = str(import_torchscript().load(file).inlined_graph)
    assert "aten::fake_quantize_per_tensor_affine" in code
    assert "aten::fake_quantize_per_channel_affine" in code


def test_it_runs_without_deploykit_and_gives_the_engines_answers(tmp_path, photos):
    settings = [*QUICK, "gate.agreement=0"]
    out = deploykit.export(tiny_model(), quant="pact", bits=3, data=photos, set=settings, out=tmp_path / "b")
    np.save(tmp_path / "pixels.npy", leaves(5))
    script = (
        "import numpy, sys, torch; from torch.jit._serialization import load; sys.modules['deploykit'] = None\n"
        "logits = load('b/torchscript_int8.pt')(torch.tensor(numpy.load('pixels.npy')))\n"
        "numpy.save('logits.npy', logits.detach().numpy())"
    )
    run = run_python("-c", script, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    logits = np.load(tmp_path / "logits.npy")
    assert logit_error(logits, Predictor(out, runtime="onnxruntime", device="cpu").logits(leaves(5))) < 0.05
    assert logit_error(logits, Predictor(out, device="cpu", precision="float32").logits(leaves(5))) > 0.2
