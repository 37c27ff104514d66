"""The losses of a model that gives vectors."""

import torch
from torch import Tensor
from torch.nn import functional

from deploykit.common.core.outputs import EMBEDDING
from deploykit.compiler.objectives.base import Objective, Tensors, random_signs

_SHARPNESS = 10  # turns a difference of cosines into a logit


class EmbeddingObjective(Objective):
    output_names = (EMBEDDING,)
    refused_settings = ("mix", "mixup", "class_weights")  # triplets are of one dataset's inputs, unblended

    def distance(self, student: Tensors, teacher: Tensors, temperature: float = 1) -> Tensor:
        """Returns the squared error over the teacher's squared length. Small angles give twice 1 - cosine."""
        ours, theirs = student[EMBEDDING], teacher[EMBEDDING]
        return (ours - theirs).square().sum(dim=1) / theirs.square().sum(dim=1).clamp(min=1e-20)

    def supervised_loss(
        self, outputs: Tensors, labels: Tensor, smoothing: float = 0, class_weights: Tensor | None = None
    ) -> Tensor:
        """Returns the batch-hard triplet loss with a soft margin (Hermans et al. 2017), on cosines.

        Each input should be nearer to the farthest of its own label in the batch than to the nearest of another.
        An input that lacks either has no loss, which is why the `pk` sampler suits this best.
        """
        vectors = functional.normalize(outputs[EMBEDDING], dim=1)
        cosines = vectors @ vectors.T
        is_other = labels[:, None] != labels[None, :]
        is_partner = ~is_other & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        farthest_partner = cosines.masked_fill(~is_partner, 2).amin(dim=1)
        nearest_other = cosines.masked_fill(~is_other, -2).amax(dim=1)
        losses = functional.softplus(_SHARPNESS * (nearest_other - farthest_partner))
        return losses * (is_partner.any(dim=1) & is_other.any(dim=1))

    def margin(self, outputs: Tensors) -> Tensor:
        """Sums the vector's values with random signs, so that every direction counts alike, relative to its length."""
        vectors = functional.normalize(outputs[EMBEDDING], dim=1)
        return (vectors * random_signs(vectors)).sum()
