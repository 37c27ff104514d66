import pytest
import torch

from deploykit.training.muon import Muon, orthogonalized


@pytest.mark.parametrize("shape", [(16, 144), (64, 27)])
def test_an_update_keeps_its_directions_and_evens_out_their_sizes(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    sizes = left.T @ orthogonalized(matrix) @ right.T
    torch.testing.assert_close(sizes, sizes.diagonal().diag(), atol=1e-3, rtol=0)
    assert sizes.diagonal().min() > 0.65
    assert sizes.diagonal().max() < 1.25


def test_a_convolution_moves_as_pytorchs_muon_moves_its_matrix():
    torch.manual_seed(0)
    start, gradients = torch.randn(8, 4, 3, 3), torch.randn(3, 8, 4, 3, 3)
    ours, theirs = start.clone(memory_format=torch.channels_last), start.flatten(1).clone()
    optimizers = (
        Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.1}], momentum=0.9),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in gradients:
        ours.grad, theirs.grad = gradient, gradient.flatten(1)
        for optimizer in optimizers:
            optimizer.step()
    assert (theirs - start.flatten(1)).abs().mean() > 0.02
    torch.testing.assert_close(ours.flatten(1), theirs, atol=5e-3, rtol=0)  # PyTorch computes in bfloat16
