"""The losses of a model that gives any number of tags."""

from torch import Tensor
from torch.nn import functional

from deploykit.compiler.objectives.base import Tensors, random_signs
from deploykit.compiler.objectives.classification import ClassificationObjective


class MultiLabelObjective(ClassificationObjective):
    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        """Binary cross-entropy, summed over the tags. A tag's weight multiplies the loss of the inputs that have it."""
        logits = self.logits(outputs)
        wanted = labels.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        losses = functional.binary_cross_entropy_with_logits(logits, wanted, pos_weight=class_weights, reduction="none")
        return losses.sum(dim=1)

    def margin(self, outputs: Tensors) -> Tensor:
        """Every tag counts, the more the less sure the model is of it."""
        logits = self.logits(outputs)
        scores = logits.detach().sigmoid()
        return (logits * random_signs(logits) * 2 * (scores * (1 - scores)).sqrt()).sum()
