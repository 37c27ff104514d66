"""The real Torch-TensorRT converts the programs, and TensorRT for RTX builds them."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import deploykit
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.outputs import relative_error
from deploykit.compiler.quant.fake_quantized import for_torch_tensorrt
from tests.support import QUICK, TinyResNet, calibrated, installed_tool, leaves, need, run_python, settled, tiny_model

ROOT = Path(__file__).parents[3]


class Mobile(TinyResNet):
    """It adds what a MobileNet has, and a batch norm that no layer can take in."""

    def __init__(self):
        super().__init__()
        self.depthwise = nn.Sequential(nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.Hardswish())
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 32, 1), nn.Hardsigmoid())
        self.wide = nn.Linear(32, 32)

    def forward(self, x):
        x = self.depthwise(self.block2(self.block1(self.stem(x))))
        return self.fc(self.wide((x * self.excite(x)).mean((2, 3))).relu())


@pytest.fixture(scope="module")
def layers_of(tmp_path_factory):
    """Builds a bundle's engine. It must pass its self-check, which compares the program with the simulation."""
    need("tensorrt_rtx", "tensorrt-rtx")
    paths = os.pathsep.join([str(ROOT), str(installed_tool("torch-tensorrt"))])

    def build(bundle, *faults):
        program = ("-m", "tests.runtime.engines.stand_in_gpu", bundle, "auto", *faults)
        run = run_python(*program, PYTHONPATH=paths, DEPLOYKIT_CACHE=str(tmp_path_factory.mktemp("cache")))
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout.splitlines()[-1])["layers"]

    return build


@pytest.fixture(scope="module")
def pact_bundle(tmp_path_factory, photos):
    torch.manual_seed(0)
    settings = {"quant": "pact", "target": "gpu", "data": photos, "keep": 0, "set": QUICK, "max_batch": 8}
    return deploykit.export(settled(Mobile()), **settings, device="cpu", out=tmp_path_factory.mktemp("pact") / "b")


def test_the_engine_has_the_int8_layers_of_the_onnx_graph(layers_of, cli, pact_bundle):
    assert cli("compile", "-b", pact_bundle, "--runtime", "tensorrt-rtx").out.endswith("2 in float16, 8 in int8\n")
    assert layers_of(pact_bundle) == {"int8": 8, "float16": 2}


def test_without_the_rule_for_constant_folding_no_layer_is_int8(layers_of, pact_bundle):
    assert layers_of(pact_bundle, "--fold-quantizers") == {"float16": 10}


def test_a_float16_program_with_condensed_outputs_builds(layers_of, gpu_segmenter):
    assert Bundle.open(gpu_segmenter).graph("program").condensed
    assert layers_of(gpu_segmenter) == {"float16": 1}


@pytest.mark.parametrize("bits", [8, 4])
def test_in_float32_the_program_equals_the_simulation(bits):
    simulation, pixels = calibrated(tiny_model(), bits=bits), torch.tensor(leaves(8))
    expected = simulation.quantized_outputs([pixels], "gpu")
    assert relative_error(simulation.objective.run(for_torch_tensorrt(simulation), [pixels]), expected) < 1e-5


@pytest.mark.gpu
def test_on_a_gpu_the_int8_engine_passes_its_self_check(request):
    pytest.importorskip("torch_tensorrt", reason="needs the extra for torch-tensorrt")
    with deploykit.Predictor(request.getfixturevalue("pact_bundle"), runtime="torch-tensorrt") as predictor:
        assert predictor.precision == "int8"
