"""The optimizers and their schedule."""

import math

import torch
from torch import nn

from deploykit.common.config.training import TrainingSettings
from deploykit.compiler.quant.pact import Quantizer


def learning_rate_share(step: int, total: int, settings: TrainingSettings) -> float:
    """Returns the fraction of the peak learning rate at `step`, counted from 0: a linear warm-up, then the decay."""
    warmup = round(settings.warmup * total)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if settings.schedule == "piecewise":
        milestones_passed = sum(step >= round(milestone * total) for milestone in settings.milestones)
        return settings.gamma**milestones_passed
    done = (step - warmup) / max(1, total - warmup)
    if settings.schedule == "linear":
        return 1 - done
    return (1 + math.cos(math.pi * done)) / 2


def make_optimizers(student: nn.Module, settings: TrainingSettings) -> list[torch.optim.Optimizer]:
    """Makes one optimizer for the weights and one for the thresholds, each only where there are any to learn.

    Each parameter group has a `peak_lr`, which the loop multiplies by `learning_rate_share`.
    """
    quantizers = [module for module in student.modules() if isinstance(module, Quantizer)]
    levels = {threshold: 2**quantizer.bits - 1 for quantizer in quantizers for threshold in quantizer.parameters()}
    learned = [tensor for tensor in student.parameters() if tensor.requires_grad]
    optimizers = []
    if weights := [tensor for tensor in learned if tensor not in levels]:
        optimizers.append(_weight_optimizer(weights, settings))
    if thresholds := {threshold: count for threshold, count in levels.items() if threshold.requires_grad}:
        optimizers.append(_threshold_optimizer(thresholds, settings))
    return optimizers


def _weight_optimizer(weights: list[nn.Parameter], settings: TrainingSettings) -> torch.optim.Optimizer:
    matrices = [tensor for tensor in weights if tensor.ndim > 1]
    biases_and_norms = [tensor for tensor in weights if tensor.ndim <= 1]
    groups = [
        {"params": matrices, "weight_decay": settings.weight_decay, "peak_lr": settings.lr},
        {"params": biases_and_norms, "weight_decay": 0.0, "peak_lr": settings.lr},
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum)
    return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=True)


def _threshold_optimizer(thresholds: dict[nn.Parameter, int], settings: TrainingSettings) -> torch.optim.Optimizer:
    """Makes Adam for the thresholds, each of which is given with the number of levels of its quantizer."""
    # Thresholds span orders of magnitude, so each moves in proportion to where it starts. Adam's own
    # `weight_decay` adds to the gradient, which is the paper's L2 penalty.
    # PACT's gradient knows only clipping, so it only raises a threshold. The penalty stands for the rounding
    # noise, so it falls with the square of the number of levels.
    fewest = min(thresholds.values())
    groups = [
        {
            "params": [threshold],
            "peak_lr": settings.threshold_lr * abs(threshold.item()),
            "weight_decay": settings.threshold_decay * (fewest / levels) ** 2,
        }
        for threshold, levels in thresholds.items()
    ]
    return torch.optim.Adam(groups)
