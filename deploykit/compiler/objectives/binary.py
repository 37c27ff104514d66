"""The losses of a yes-or-no model."""

from torch import Tensor
from torch.nn import functional

from deploykit.compiler.objectives.base import Tensors
from deploykit.compiler.objectives.classification import ClassificationObjective


class BinaryObjective(ClassificationObjective):
    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        """Binary cross-entropy. A model with two outputs has the loss of any classifier."""
        if self.meaning.width == 2:
            return super().supervised_loss(outputs, labels, smoothing, class_weights)
        logits = self.logits(outputs)[:, 0]
        wanted = labels.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        losses = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        return losses if class_weights is None else losses * class_weights[labels]
