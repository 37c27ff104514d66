"""Outliers in depthwise and transformer layers, and the estimate of each layer's sensitivity."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from torch import nn

from deploykit import ModelError
from deploykit.compiler.quant.bias_correction import correct_biases
from deploykit.compiler.quant.calibration import calibrate, fit_weight_thresholds
from deploykit.compiler.quant.costs import cheap_and_sensitive
from deploykit.compiler.quant.equalization import equalize, measure_factors
from deploykit.compiler.quant.headroom import add_headroom
from deploykit.compiler.quant.sensitivity import profile
from tests.support import calibrated, leaves, logit_error, simulate, tiny_model


def depthwise(activation=nn.ReLU):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), activation(), nn.Conv2d(16, 16, 8, 8, groups=16), nn.Flatten(), nn.Linear(144, 10)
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


@pytest.mark.parametrize(
    "make", [depthwise, partial(depthwise, nn.Hardswish), partial(depthwise, nn.SiLU), transformer]
)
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


@pytest.mark.parametrize(("activation", "rounded"), [(nn.ReLU, ["1:relu"]), (nn.SiLU, ["1:silu"])])
def test_nothing_is_rounded_between_a_convolution_and_its_activation(activation, rounded):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), activation(), nn.Conv2d(4, 10, 32), nn.Flatten())
    assert [quantizer.name for quantizer in simulate(model).quantizers] == ["input", *rounded]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@torch.no_grad()
def test_bias_correction_removes_the_mean_error_on_other_inputs(target):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.SiLU(), nn.Conv2d(16, 16, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    simulation, x = calibrated(model), torch.tensor(leaves(64, start=300))
    simulation.quantizers[1].set_thresholds(-100, 100)  # so the negative values all round to zero

    def mean_error():
        expected = simulation(x)
        with simulation.simulating(target):
            return float((simulation(x) - expected).mean(0).norm())

    before, in_float = mean_error(), simulation(x)
    correct_biases(simulation, torch.tensor(leaves(64)).split(8))
    assert mean_error() < before / 2
    assert torch.equal(simulation(x), in_float)


def test_only_a_layer_that_is_both_cheap_and_sensitive_is_left_in_float():
    sensitivity = {"cheap and sensitive": 3, "costly and sensitive": 3, "cheap": 0.1, "costly": 1}
    costs = {name: 1 if name.startswith("cheap") else 40 for name in sensitivity}
    assert cheap_and_sensitive(sensitivity, costs) == ["cheap and sensitive"]
