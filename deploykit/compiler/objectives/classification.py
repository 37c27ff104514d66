"""The losses of a classifier: of classes that exclude each other, of a yes or a no, or of any number of tags."""

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.common.core.outputs import LOGITS
from deploykit.compiler.objectives.base import Objective, Tensors, random_signs

_SMALLEST_PROBABILITY = 1e-30
_CLOSEST_TO_ONE = 1 - 2**-24


class ClassificationObjective(Objective):
    output_names: tuple[str, ...] = (LOGITS,)

    def logits(self, outputs: Tensors) -> Tensor:
        """Undoes a softmax or sigmoid that the network ends in."""
        values = outputs[LOGITS]
        if self.meaning.final_activation == "softmax":
            return values.clamp(min=_SMALLEST_PROBABILITY).log()
        if self.meaning.final_activation == "sigmoid":
            return values.clamp(_SMALLEST_PROBABILITY, _CLOSEST_TO_ONE).logit()
        return values

    def to_linear(self, outputs: Tensors) -> Tensor:
        logits = self.logits(outputs)
        if self._activation == "softmax":  # it ignores what all logits share, so a head need not learn that
            return logits - logits.mean(dim=1, keepdim=True)
        return logits

    def from_linear(self, values: Tensor) -> Tensor:
        if self.meaning.final_activation == "softmax":
            return values.softmax(dim=1)
        if self.meaning.final_activation == "sigmoid":
            return values.sigmoid()
        return values

    def distance(self, student: Tensors, teacher: Tensors, temperature: float = 1) -> Tensor:
        """Returns the Kullback-Leibler divergence of the scores, or the squared error of other values."""
        ours, theirs = self.logits(student), self.logits(teacher)
        if self._activation == "none":
            return (ours - theirs).square().mean(dim=1)
        ours, theirs = (self._log_probabilities(logits / temperature) for logits in (ours, theirs))
        divergence = functional.kl_div(ours, theirs, log_target=True, reduction="none")
        return divergence.flatten(1).sum(dim=1) * temperature**2  # so that the gradient keeps its size

    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        logits = self.logits(outputs)
        if self._activation == "sigmoid":
            classes = logits.shape[1]
            wanted = functional.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
            losses = functional.binary_cross_entropy_with_logits(logits, wanted.to(logits.dtype), reduction="none")
            losses = losses.sum(dim=1)
        else:
            losses = functional.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")
        return losses if class_weights is None else losses * class_weights[labels]

    def margin(self, outputs: Tensors) -> Tensor:
        """Sums the lead of the best class over the second."""
        logits = self.logits(outputs)
        if logits.shape[1] == 1:
            return logits.sum()
        best, second = logits.topk(2).values.unbind(dim=1)
        return (best - second).sum()

    @property
    def _activation(self) -> str:
        return self.meaning.final_activation or self.meaning.score

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        if self._activation == "sigmoid":  # each class is a choice between itself and nothing
            logits = torch.stack([logits, torch.zeros_like(logits)], dim=1)
        return logits.log_softmax(dim=1)


class BinaryObjective(ClassificationObjective):
    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        """Returns the binary cross-entropy. A model with two outputs has the loss of any classifier."""
        if self.meaning.width == 2:
            return super().supervised_loss(outputs, labels, smoothing, class_weights)
        logits = self.logits(outputs)[:, 0]
        wanted = labels.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        losses = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        return losses if class_weights is None else losses * class_weights[labels]


class MultiLabelObjective(ClassificationObjective):
    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        """Sums the tags' binary cross-entropy. A tag's weight multiplies the loss of the inputs that have it."""
        logits = self.logits(outputs)
        wanted = labels.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        losses = functional.binary_cross_entropy_with_logits(logits, wanted, pos_weight=class_weights, reduction="none")
        return losses.sum(dim=1)

    def margin(self, outputs: Tensors) -> Tensor:
        """Sums the logits of all tags, each with more weight the less sure the model is of it."""
        logits = self.logits(outputs)
        scores = logits.detach().sigmoid()
        return (logits * random_signs(logits) * 2 * (scores * (1 - scores)).sqrt()).sum()
