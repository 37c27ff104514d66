"""The integers that each target computes with, and the step between them."""

from typing import NamedTuple

import torch
from torch import Tensor

from deploykit.common.core.precision import Target

FEW_BITS = 6
"""Up to here weights take all 2^bits levels, evenly around zero as in the paper: the odd integers, which fit int8."""


class Grid(NamedTuple):
    """A value is `scale * k` for a whole k from `lowest` to `highest`."""

    scale: float
    lowest: int
    highest: int


def activation_grid(low: float, high: float, bits: int, target: Target) -> Grid:
    """Returns the integers on which a target holds an activation that is clipped to `low` and `high`.

    The CPU has uint8 with any zero point. TensorRT has int8 around zero, so a ReLU's output gets half of it.
    """
    levels = 2**bits - 1
    if target == "cpu":
        scale = (high - low) / levels
        lowest = round(low / scale)
        return Grid(scale, lowest, lowest + levels)
    if low == 0:
        highest = min(levels, 127)
        return Grid(high / highest, 0, highest)
    highest = levels // 2
    return Grid(max(high, -low) / highest, -highest - 1, highest)


def activation_grid_on_device(
    low: Tensor, high: Tensor, signed: bool, bits: int, target: Target
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the three numbers of `activation_grid` as float32 tensors, where the thresholds are."""
    low, high, levels = low.double(), high.double(), 2**bits - 1
    if target == "cpu":
        scale = (high - low) / levels
        lowest = (low / scale).round()
        return scale.float(), lowest.float(), (lowest + levels).float()
    if signed:
        highest = levels // 2
        scale, ends = torch.maximum(high, -low) / highest, (-highest - 1, highest)
    else:
        highest = min(levels, 127)
        scale, ends = high / highest, (0, highest)
    scale = scale.float()
    return scale, torch.full_like(scale, ends[0]), torch.full_like(scale, ends[1])


def weight_limit(bits: int, target: Target) -> int:
    """Returns the largest magnitude of a weight's integer.

    A CPU without VNNI adds pairs of uint8 x int8 products in 16 bits, and saturates. 2 * 255 * 64 still fits,
    so weights within 64 give the same answer on every CPU.
    """
    limit: int = 2**bits - 1 if bits <= FEW_BITS else 2 ** (bits - 1) - 1
    return min(limit, 64) if target == "cpu" else limit


def round_to_odd(steps: Tensor, limit: int) -> Tensor:
    """Rounds to the nearest odd integer from `-limit` to `limit`."""
    return (steps / 2).floor_().mul_(2).add_(1).clamp_(-limit, limit)
