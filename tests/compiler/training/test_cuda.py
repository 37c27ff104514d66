"""These need a GPU, but no data, download or TensorRT."""

import pytest
import torch

import deploykit
from deploykit import Predictor
from deploykit.common.bundle.reader import Bundle
from tests.support import QUICK, TinyResNet, calibrated, leaves, logit_error, settled, tiny_model


class MakesATensor(TinyResNet):
    def forward(self, x):
        return super().forward(x + torch.ones_like(x[:, :1], device=x.device) * torch.arange(32, device=x.device) / 32)


def test_moving_a_simulation_also_moves_the_tensors_that_it_creates():
    simulation = calibrated(settled(MakesATensor()))
    simulation.move(torch.device("meta"))
    assert simulation(torch.tensor(leaves(2))).device.type == "meta"


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_pact_trains_on_cuda(gpu_or_rehearsal, tmp_path, photos, target, caplog):
    caplog.set_level("INFO", "deploykit")
    device = gpu_or_rehearsal
    out = deploykit.export(
        tiny_model(), quant="pact", data=photos, target=target, device=device, set=QUICK, out=tmp_path / "bundle"
    )
    assert f"PACT on {device}" in caplog.text
    assert Bundle.open(out).manifest.accuracy.top1_agreement >= 0.8


@pytest.mark.gpu
def test_torchscript_on_cuda_matches_the_cpu(float_bundle):
    with (
        Predictor(float_bundle, runtime="torchscript", frontend="cpu", device="cuda:0") as on_gpu,
        Predictor(float_bundle, runtime="torchscript", device="cpu") as on_cpu,
    ):
        assert on_gpu.device == "cuda:0"
        assert logit_error(on_gpu.logits(leaves(9)), on_cpu.logits(leaves(9))) < 0.02
