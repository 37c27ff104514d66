"""Outliers in depthwise and transformer layers, and the estimate of each layer's sensitivity."""

import numpy as np
import pytest
import timm
import torch
from torch import nn

from deploykit import ModelError
from deploykit.quant.calibration import calibrate, fit_weight_thresholds
from deploykit.quant.equalization import equalize, measure_factors
from deploykit.quant.headroom import add_headroom
from deploykit.quant.sensitivity import profile
from tests.support import calibrated, leaves, logit_error, simulate, tiny_model


def depthwise():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 8, 8, groups=16), nn.Flatten(), nn.Linear(144, 10)
    )
    ranges = torch.logspace(-1, 2, 16)
    model[0].weight *= ranges.view(-1, 1, 1, 1)
    model[0].bias *= ranges
    model[2].weight /= ranges.view(-1, 1, 1, 1)
    return model


def transformer():
    model = timm.create_model("test_vit", img_size=32, depth=2, num_classes=10)
    for block in model.blocks:
        for norm, reader in ((block.norm1, block.attn.qkv), (block.norm2, block.mlp.fc1)):
            reader.weight *= 5
            norm.weight[:2] *= 200
            reader.weight[:, :2] /= 200
    return model


@pytest.mark.parametrize("make", [depthwise, transformer])
@torch.no_grad()
def test_equalization_keeps_the_float_function_and_rescues_int8(make):
    torch.manual_seed(0)
    model, x, errors = make().eval(), torch.tensor(leaves(16)), []
    for equalized in (False, True):
        simulation = simulate(model)
        expected = simulation(x).numpy()
        if equalized:
            equalize(simulation, measure_factors(simulation, [x]))
            assert logit_error(simulation(x).numpy(), expected) < 1e-4
        calibrate(simulation, [x], "cpu")
        fit_weight_thresholds(simulation, "cpu")
        with simulation.simulating("cpu"):
            errors.append(logit_error(simulation(x).numpy(), expected))
    assert errors[1] < min(0.06, errors[0] / 5)


def test_the_estimate_matches_quantizing_each_layer_alone():
    simulation, x = calibrated(tiny_model()), torch.tensor(leaves(64, start=300))
    estimated, measured = profile(simulation, x.split(16), "cpu").sensitivity, {}
    with torch.no_grad():
        best = simulation(x).topk(2)
        for name in estimated:
            with simulation.simulating("cpu", also_float=set(estimated) - {name}):
                moved = simulation(x).gather(1, best.indices) - best.values
            measured[name] = float((moved[:, 0] - moved[:, 1]).square().mean().sqrt())
    assert max(estimated, key=estimated.get) == max(measured, key=measured.get)
    np.testing.assert_allclose(list(estimated.values()), list(measured.values()), rtol=0.4)


def test_an_operator_without_a_gradient_is_named():
    class Odd(nn.Sequential):
        def forward(self, x):
            logits = super().forward(x).mean((2, 3))
            return torch.igamma(logits.abs() + 1, torch.ones_like(logits))

    with pytest.raises(ModelError, match=r"Quantizing needs the model's gradients.*igamma"):
        add_headroom(calibrated(Odd(nn.Conv2d(3, 10, 1))), torch.tensor(leaves(2)), "cpu", 1.5)
