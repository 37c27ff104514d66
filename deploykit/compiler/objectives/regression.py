"""The losses of a model that gives numbers or a map of them: the squared error, in units of each value's variance."""

import math

import torch
from torch import Tensor

from deploykit.common.tasks.regression import VALUES, check_label_shape
from deploykit.compiler.objectives.base import GraphOutputs, Objective, Tensors, random_signs
from deploykit.compiler.objectives.heads import tensor_at


class RegressionObjective(Objective):
    output_names = (VALUES,)
    refused_settings = ("label_smoothing", "class_weights")
    _variance = torch.ones(())

    def outputs_of(self, returned: object) -> GraphOutputs:
        values = tensor_at(returned, self.head)
        return values if self.meaning.locates else values.reshape(-1, self.meaning.width)

    def scale_to(self, targets: Tensor) -> None:
        """Measures the variance of some targets, so that neither a value's unit nor PACT's penalty rules the loss."""
        variance = targets.float().var(dim=None if self.meaning.locates else 0, correction=0)
        self._variance = torch.where(variance > 0, variance, 1)

    def distance(self, student: Tensors, teacher: Tensors, temperature: float = 1) -> Tensor:
        errors = student[VALUES].float() - teacher[VALUES].float()
        return (errors.square() / self._variance.to(errors.device)).flatten(1).mean(dim=1)

    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        check_label_shape(labels.shape[1:], outputs[VALUES].shape[1:])
        return self.distance(outputs, {VALUES: labels.reshape_as(outputs[VALUES])})

    def margin(self, outputs: Tensors) -> Tensor:
        values = outputs[VALUES]
        return (values * random_signs(values)).sum() / math.sqrt(values[0].numel())
