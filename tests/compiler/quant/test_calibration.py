import pytest
import torch
from torch import nn

from deploykit.compiler.quant.calibration import Histogram
from deploykit.compiler.quant.headroom import add_headroom
from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.pact import Quantizer
from deploykit.compiler.quant.rounding import round_with_feedback
from deploykit.errors import ModelError
from tests.support import PREPROCESSING, calibrated, leaves, tiny_model


@pytest.mark.parametrize("signed", [False, True])
def test_thresholds_beat_min_and_max_and_are_near_the_best(signed):
    torch.manual_seed(0)
    values = torch.randn(50_000) * torch.randn(50_000).abs()
    values = values if signed else values.relu()
    histogram, quantizer = Histogram(), Quantizer("a", signed, bits=4)
    for part in values[values.abs().argsort()].split(5000):  # so that the range grows many times
        histogram.add(part)

    def error(low, high):
        quantizer.set_thresholds(low, high)
        return (quantizer(values, "cpu") - values).square().mean().item()

    ours = error(*histogram.best_thresholds(quantizer, "cpu"))
    least, most = values.min().item(), values.max().item()
    assert histogram.counts.sum() == len(values)
    assert ours < 0.6 * error(least, most)
    assert ours < 1.03 * min(error(least * share / 50, most * share / 50) for share in range(1, 51))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_tensor_is_sampled_evenly_over_its_channels(layout):
    """A step of 8 or 9 through this shape would see some channels only."""
    values = torch.arange(1.0, 37).view(1, -1, 1, 1).expand(8, -1, 96, 80).contiguous(memory_format=layout)
    histogram = Histogram()
    histogram.add(values)
    assert histogram.counts[histogram.counts > 0].tolist() == pytest.approx([8 * 96 * 80] * 36, rel=0.01)


def test_the_counts_are_those_of_histc_but_for_values_on_the_edge_of_a_bin():
    values, histogram = 3 * torch.randn(50_000, generator=torch.Generator().manual_seed(0)), Histogram()
    histogram.add(values)
    values[:3] = torch.tensor([-histogram.reach, 0, histogram.reach])
    expected = torch.histc(values, len(histogram.counts), -histogram.reach, histogram.reach)
    counts = histogram._count(values)
    bins_moved = (counts.cumsum(0) - expected.cumsum(0)).abs().sum()  # by all the values together
    assert counts.sum() == len(values)
    assert bins_moved < len(values) / 1000


def test_an_outlier_at_the_same_place_in_every_batch_is_counted():
    values, histogram = torch.zeros(8, 197, 768), Histogram()
    values[3, 0, 7] = 100
    for _ in range(10):
        histogram.add(values)
    assert histogram.counts[histogram.counts > 0][-1] == 10


def test_pixels_around_a_mean_of_one_half_keep_their_levels():
    values = (torch.arange(256.0) - 127.5).repeat(10) / 127.5
    histogram, quantizer = Histogram(), Quantizer("input", signed=True)
    histogram.add(values)
    quantizer.set_thresholds(*histogram.best_thresholds(quantizer, "cpu"))
    assert len(quantizer(values, "cpu").unique()) >= 250  # ties that round to even would leave half


def test_nan_during_calibration_is_refused():
    with pytest.raises(ModelError, match="NaN or infinity"):
        Histogram().add(torch.tensor([1.0, torch.nan]))


@pytest.mark.parametrize("groups", [1, 4])
def test_bias_correction_restores_the_mean_output(groups):
    torch.manual_seed(0)
    layer = Layer("a", torch.conv2d, {"groups": groups}, torch.randn(8, 16 // groups, 1, 1), None)
    layer.bits = 3
    layer.clip_share.fill_(2)
    x = torch.rand(4, 16, 5, 5) + torch.arange(16).view(-1, 1, 1)
    wanted = layer(x).mean((0, 2, 3))
    layer.target = "cpu"
    assert (layer(x).mean((0, 2, 3)) - wanted).abs().max() > 1
    layer.input_mean.copy_(x.mean((0, 2, 3)))
    torch.testing.assert_close(layer(x).mean((0, 2, 3)), wanted, atol=1e-3, rtol=0)


def test_rounding_with_feedback_halves_the_error_on_images():
    torch.manual_seed(0)
    weight, x = torch.randn(16, 3, 5, 5) * 15, torch.tensor(PREPROCESSING.normalise(leaves(4)))
    codes = round_with_feedback(weight, 64)
    assert torch.equal(codes, codes.round().clamp(-64, 64))
    assert (
        nn.functional.conv2d(x, codes - weight).norm() < 0.5 * nn.functional.conv2d(x, weight.round() - weight).norm()
    )


def test_headroom_widens_some_thresholds_within_its_limit_but_not_the_inputs():
    simulation = calibrated(tiny_model())
    before = {quantizer.name: quantizer.high.item() for quantizer in simulation.quantizers}
    add_headroom(simulation, torch.tensor(leaves(8)), "cpu", most=2)
    factors = {quantizer.name: quantizer.high.item() / before[quantizer.name] for quantizer in simulation.quantizers}
    assert factors.pop("input") == 1
    assert min(factors.values()) == 1 < max(factors.values()) <= 2
