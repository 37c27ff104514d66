"""What training minimises. Each function gives one value for each input."""

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.core.outputs import Score


def distillation(student: Tensor, teacher: Tensor, score: Score, temperature: float = 1) -> Tensor:
    """How far the student's scores are from the teacher's. Zero where they agree."""
    if score == "none" or (score == "softmax" and student.shape[1] == 1):
        return (student - teacher).square().mean(dim=1)
    student, teacher = student / temperature, teacher / temperature
    if score == "sigmoid":  # each class is a choice between itself and nothing
        student, teacher = (torch.stack([x, torch.zeros_like(x)], dim=1) for x in (student, teacher))
    divergence = functional.kl_div(student.log_softmax(1), teacher.log_softmax(1), log_target=True, reduction="none")
    return divergence.flatten(1).sum(dim=1) * temperature**2  # which keeps the gradient's size


def supervision(logits: Tensor, labels: Tensor, score: Score, smoothing: float = 0) -> Tensor:
    if score != "sigmoid":
        return functional.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")
    wanted = functional.one_hot(labels, logits.shape[1]) * (1 - smoothing) + smoothing / logits.shape[1]
    return functional.binary_cross_entropy_with_logits(logits, wanted.to(logits.dtype), reduction="none").sum(dim=1)
