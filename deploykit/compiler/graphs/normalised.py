"""Bridges the normalised batches of training and the pixels that a graph takes."""

import torch
from torch import Tensor, nn

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.compiler.objectives.base import Objective, Tensors


class FromNormalised(nn.Module):
    """Lets a network that takes a graph's input take a loader's normalised batches. It returns named outputs."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, objective: Objective, spec: InputSpec, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self.objective = objective
        self.wants_pixels = spec.layout == "uint8_nhwc"
        self.is_bgr = preprocessing.channel_order == "bgr"
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std), persistent=False)

    def forward(self, images: Tensor) -> Tensors:
        if self.wants_pixels:
            images = images.movedim(1, -1) * self.std + self.mean
            if self.is_bgr:
                images = images.flip(-1)
        outputs = self.objective.named(self.network(images))
        return {name: output.float() for name, output in outputs.items()}  # losses are not computed in half precision
