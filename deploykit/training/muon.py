"""Muon (Jordan et al. 2024): momentum whose update is made orthogonal, so that it moves a layer in all its directions.

`torch.optim.Muon` takes no convolutions, and computes in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_SIZE_OF_AN_ADAM_UPDATE = 0.2  # as a root mean square (Liu et al. 2025), so that a learning rate means much the same


class Muon(torch.optim.Optimizer):
    """For weights of two or more axes, of which the first is the output channel."""

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group)

    def _update(self, weight: Tensor, group: dict[str, Any]) -> None:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
        ahead = weight.grad.lerp(velocity, group["momentum"]).flatten(1)  # Nesterov's look ahead
        size = _SIZE_OF_AN_ADAM_UPDATE * max(ahead.shape) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(orthogonalized(ahead).reshape(weight.shape), alpha=group["lr"] * size)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Keeps a matrix's singular vectors, and takes each singular value that is not tiny to between 0.65 and 1.25."""
    if matrix.shape[0] > matrix.shape[1]:  # the products below are then of the shorter side
        return orthogonalized(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix
