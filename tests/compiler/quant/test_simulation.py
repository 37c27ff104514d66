import pytest
import torch
from torch import nn

from deploykit.compiler.quant.equalization import equalize, measure_factors
from deploykit.errors import GateError
from tests.support import PREPROCESSING, SPEC, calibrated, leaves, network_of, settled, simulate, tiny_model

PIXELS = torch.tensor(leaves(5, start=900))


class Awkward(nn.Module):
    """A norm with no layer before it, a layer used twice, a computed weight, a write through a view, `view`."""

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 8, 3, padding="same"))
        self.norm = nn.BatchNorm2d(8, affine=False)
        self.twice = nn.Conv2d(8, 8, 3, stride=2, groups=2)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(8 * 7 * 7, 12), nn.BatchNorm1d(12), nn.Linear(12, 4))

    def forward(self, x):
        x = self.norm(self.first(x).tanh())
        x[:, :2] += 1
        x = self.twice(self.twice(x).relu())
        return self.head(x.view(x.shape[0], -1))


@pytest.mark.parametrize("make", [tiny_model, lambda: settled(Awkward())])
def test_in_float_it_computes_what_the_model_does(make):
    model = make()
    expected = network_of(model, SPEC, PREPROCESSING)(PIXELS)
    torch.testing.assert_close(simulate(model)(PIXELS), expected, atol=1e-4, rtol=1e-4)


def test_training_the_simulation_leaves_the_model_alone():
    model = tiny_model()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    for tensor in simulate(model).state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(model.state_dict(), before)


def test_each_target_quantizes_what_its_kernels_need():
    sites = simulate(tiny_model()).sites
    on_gpu = {site.quantizer.name for site in sites if "gpu" in site.targets}
    on_cpu = {site.quantizer.name for site in sites if "cpu" in site.targets}
    layer_inputs = {"input", "stem.2:relu", "block1:relu", "block1:relu#2", "block2:relu", "model:mean"}
    assert on_gpu == layer_inputs | {"block2.down:output"}
    assert on_cpu - on_gpu == {"block1.conv2:output", "block2.conv2:output", "block2:relu#2"}
    signed = {site.quantizer.name for site in sites if site.quantizer.signed}
    assert signed == {"input", "block1.conv2:output", "block2.conv2:output", "block2.down:output"}


def test_equalization_shrinks_an_outlier_channel_and_keeps_the_float_function():
    model = tiny_model()
    with torch.no_grad():
        model.block1.bn1.weight[3] *= 400
        model.block1.bn1.bias[3] *= 400
        model.block1.conv2.weight[:, 3] /= 400
    simulation = simulate(model)
    before = simulation(PIXELS)
    factors = measure_factors(simulation, [PIXELS])
    equalize(simulation, factors)
    assert 100 < factors["block1.conv1"][3] < 400  # its small weights let it hand over most of its excess
    assert "stem.0" not in factors  # a skip reads it too
    torch.testing.assert_close(simulation(PIXELS), before, atol=1e-3, rtol=1e-3)


def test_a_live_norm_folds_exactly_after_training():
    simulation = calibrated(tiny_model())
    layer = simulation.layers[1]
    layer.target, layer.norm.live = "cpu", True
    x, before = torch.rand(4, 16, 8, 8), layer.norm.mean.clone()
    layer.train()(x)
    assert not torch.equal(layer.norm.mean, before)
    layer.norm.eval()  # the layer still takes its training path, which quantizes first and normalises after
    codes, scale, bias, _ = layer.integers("cpu")
    folded = nn.functional.conv2d(x, codes * scale.view(-1, 1, 1, 1), bias, padding=1)
    torch.testing.assert_close(folded, layer(x), atol=1e-3, rtol=1e-4)


def test_a_branch_on_the_data_is_refused_with_its_line():
    class Branching(nn.Linear):
        def forward(self, x):
            x = x.mean((2, 3))
            return super().forward(x if x.sum() > 0 else -x)

    with pytest.raises(GateError, match=r"test_simulation.py, line \d+ \(`return super\(\).forward\(x if x.sum"):
        simulate(Branching(3, 4))
