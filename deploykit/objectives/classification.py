"""A classifier's outputs and losses."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.core.outputs import LOGITS, Score
from deploykit.errors import ModelError
from deploykit.objectives.base import Objective, Tensors


class ClassificationObjective(Objective):
    output_names = (LOGITS,)

    def __init__(self, score: Score = "softmax") -> None:
        self.score = score

    def outputs_of(self, returned: object) -> Tensor:
        return logits_of(returned)

    def distance(self, student: Tensors, teacher: Tensors, temperature: float = 1) -> Tensor:
        """The Kullback-Leibler divergence of the scores or, where they are no probabilities, the squared error."""
        ours, theirs = student[LOGITS], teacher[LOGITS]
        if self.score == "none" or (self.score == "softmax" and ours.shape[1] == 1):
            return (ours - theirs).square().mean(dim=1)
        divergence = functional.kl_div(
            self._log_probabilities(ours / temperature),
            self._log_probabilities(theirs / temperature),
            log_target=True,
            reduction="none",
        )
        return divergence.flatten(1).sum(dim=1) * temperature**2  # so that the gradient keeps its size

    def supervised_loss(self, outputs: Tensors, labels: Tensor, smoothing: float = 0) -> Tensor:
        logits = outputs[LOGITS]
        if self.score != "sigmoid":
            return functional.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")
        classes = logits.shape[1]
        wanted = functional.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
        return functional.binary_cross_entropy_with_logits(logits, wanted.to(logits.dtype), reduction="none").sum(dim=1)

    def margin(self, outputs: Tensors) -> Tensor:
        """The lead of the best class over the second."""
        logits = outputs[LOGITS]
        if logits.shape[1] == 1:
            return logits.sum()
        best, second = logits.topk(2).values.unbind(dim=1)
        return (best - second).sum()

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        if self.score == "sigmoid":  # each class is a choice between itself and nothing
            logits = torch.stack([logits, torch.zeros_like(logits)], dim=1)
        return logits.log_softmax(dim=1)


def logits_of(returned: object) -> Tensor:
    """Unwraps a dict or a tuple, and refuses what is not a classifier's output."""
    if isinstance(returned, tuple | list) and returned:
        return logits_of(returned[0])
    logits = _from_mapping(returned) if isinstance(returned, Mapping) else returned
    if not isinstance(logits, Tensor):
        raise ModelError(f"The model returns a {type(logits).__name__}; only a classifier's logits can be used.")
    if logits.ndim > 2 and all(size == 1 for size in logits.shape[2:]):
        logits = logits.flatten(1)
    if logits.ndim != 2 or not logits.is_floating_point():
        raise ModelError(
            f"The model returns {logits.dtype} of shape {tuple(logits.shape)}; only classifiers are supported, "
            "with float logits of shape (batch, classes)."
        )
    return logits


def _from_mapping(returned: Mapping[object, object]) -> Tensor:
    tensors = {key: value for key, value in returned.items() if isinstance(value, Tensor)}
    has_boxes = any("box" in str(key) for key in returned)
    if not has_boxes and "logits" in tensors:
        return tensors["logits"]
    if not has_boxes and len(tensors) == 1:
        return next(iter(tensors.values()))
    raise ModelError(f"The model returns {', '.join(map(str, returned))}; only a classifier's logits can be used.")
