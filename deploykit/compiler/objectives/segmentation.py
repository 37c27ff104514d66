"""The losses of a segmenter, which is a classifier of each pixel."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.common.core.annotations import VOID
from deploykit.compiler.objectives.base import GraphOutputs, Tensors, random_signs
from deploykit.compiler.objectives.classification import ClassificationObjective
from deploykit.compiler.objectives.heads import tensor_at


class SegmentationObjective(ClassificationObjective):
    def outputs_of(self, returned: object) -> GraphOutputs:
        logits = tensor_at(returned, self.head)
        return logits if logits.ndim == 4 else logits.unsqueeze(1)

    def _class_logits(self, outputs: Tensors) -> Tensor:
        """Returns a logit for each class. A single one is the positive class's, against a background at 0."""
        logits = self.logits(outputs)
        return torch.cat([torch.zeros_like(logits), logits], dim=1) if self.meaning.width == 1 else logits

    def distance(self, student: Tensors, teacher: Tensors, temperature: float = 1) -> Tensor:
        """Returns the Kullback-Leibler divergence of the scores, averaged over the pixels."""
        ours, theirs = ((self._class_logits(each) / temperature).log_softmax(dim=1) for each in (student, teacher))
        divergence = functional.kl_div(ours, theirs, log_target=True, reduction="none")
        return divergence.sum(dim=1).mean(dim=(1, 2)) * temperature**2

    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        """Returns the cross-entropy at the size of the masks, averaged over the pixels that are not void."""
        logits = self._class_logits(outputs)
        if logits.shape[2:] != labels.shape[1:]:
            logits = functional.interpolate(logits, labels.shape[1:], mode="bilinear", align_corners=False)
        losses = functional.cross_entropy(
            logits, labels, class_weights, ignore_index=VOID, reduction="none", label_smoothing=smoothing
        )
        return losses.sum(dim=(1, 2)) / (labels != VOID).sum(dim=(1, 2)).clamp(min=1)

    def margin(self, outputs: Tensors) -> Tensor:
        """Sums each pixel's lead of the best class over the second, with more weight the closer the call is."""
        best, second = self._class_logits(outputs).topk(2, dim=1).values.unbind(dim=1)
        lead = best - second
        closeness = 2 * (lead.detach().sigmoid() * (-lead.detach()).sigmoid()).sqrt()
        return (lead * closeness * random_signs(lead)).sum() / math.sqrt(lead[0].numel())
