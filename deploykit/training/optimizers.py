"""The optimizers and their schedule."""

import math

import torch
from torch import Tensor, nn

from deploykit.config.training import TrainingSettings
from deploykit.quant.pact import Quantizer


def learning_rate_share(step: int, total: int, settings: TrainingSettings) -> float:
    """A linear warm-up into the decay. `step` counts from 0."""
    warmup = round(settings.warmup * total)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    if settings.schedule == "piecewise":
        return settings.gamma ** sum(step >= round(milestone * total) for milestone in settings.milestones)
    done = (step - warmup) / max(1, total - warmup)
    return 1 - done if settings.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


def make_optimizers(student: nn.Module, settings: TrainingSettings) -> list[torch.optim.Optimizer]:
    """One for the weights and one for the thresholds, where there are any to learn. Each group has its `peak_lr`."""
    quantizers = [module for module in student.modules() if isinstance(module, Quantizer)]
    thresholds = {limit: 2**each.bits - 1 for each in quantizers for limit in each.parameters() if limit.requires_grad}
    weights: list[Tensor] = [
        tensor for tensor in student.parameters() if tensor.requires_grad and tensor not in thresholds
    ]

    optimizers: list[torch.optim.Optimizer] = []
    if weights:
        groups = [
            {"params": [w for w in weights if (w.ndim > 1) == decays], "weight_decay": settings.weight_decay * decays}
            for decays in (True, False)
        ]
        groups = [{**group, "peak_lr": settings.lr} for group in groups]
        if settings.optimizer == "sgd":
            optimizers.append(torch.optim.SGD(groups, momentum=settings.momentum))
        else:
            optimizers.append(torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), foreach=True))
    if thresholds:
        # Thresholds span orders of magnitude, so each moves in proportion to where it starts. Adam's own
        # `weight_decay` adds to the gradient, which is the paper's L2 penalty.
        # PACT's gradient knows only clipping, so it only raises a threshold. The penalty stands for the rounding
        # noise, so it falls with the square of the number of levels.
        fewest = min(thresholds.values())
        rates = [
            {
                "params": [limit],
                "peak_lr": settings.threshold_lr * abs(limit.item()),
                "weight_decay": settings.threshold_decay * (fewest / levels) ** 2,
            }
            for limit, levels in thresholds.items()
        ]
        optimizers.append(torch.optim.Adam(rates))
    return optimizers
