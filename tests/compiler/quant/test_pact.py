import pytest
import torch

from deploykit.compiler.quant.grids import activation_grid, weight_limit
from deploykit.compiler.quant.pact import Quantizer


def test_forward_and_gradients_follow_the_papers_formula():
    quantizer = Quantizer("a", signed=False, bits=2)
    quantizer.set_thresholds(0, 3)
    x = torch.tensor([-1.0, 0.4, 0.6, 2.4, 3.0, 7.0], requires_grad=True)
    y = quantizer(x, "cpu")
    y.backward(torch.tensor([1.0, 2, 4, 8, 16, 32]))
    assert y.tolist() == [0, 0, 1, 2, 3, 3]
    assert x.grad.tolist() == [0, 2, 4, 8, 0, 0]
    assert quantizer.high.grad == 16 + 32
    assert quantizer.low.grad is None


@pytest.mark.parametrize(("target", "low_grad", "high_grad"), [("cpu", 1 + 2, 8), ("gpu", 0, 8 - 1)])
def test_a_signed_quantizer_learns_from_both_tails(target, low_grad, high_grad):
    quantizer = Quantizer("a", signed=True)
    quantizer.set_thresholds(-1, 2)
    quantizer(torch.tensor([-5.0, -1.5, 0.5, 9.0]), target).backward(torch.tensor([1.0, 2, 4, 8]))
    assert (quantizer.low.grad, quantizer.high.grad) == (low_grad, high_grad)


def test_grids_worked_by_hand():
    assert activation_grid(0, 255, 8, "cpu") == (1, 0, 255)
    assert activation_grid(-55, 200, 8, "cpu") == (1, -55, 200)
    assert activation_grid(0, 254, 8, "gpu") == (2, 0, 127)
    assert activation_grid(-254, 100, 8, "gpu") == (2, -128, 127)


def test_two_cpu_products_fit_in_sixteen_bits():
    assert 2 * 255 * weight_limit(8, "cpu") < 2**15
    assert weight_limit(8, "gpu") == 127
