"""Wraps a user's model to take what a bundle's graphs take, and such a network to take a loader's batches."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from deploykit.common.core.inputs import ClipAxes, InputSpec
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.compiler.objectives.base import GraphOutputs, Objective, Tensors


class Network(nn.Module):
    """A model with the steps that its graph needs around it: normalising pixels, ordering axes, picking outputs."""

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        spec: InputSpec,
        preprocessing: Preprocessing,
        clip_axes: ClipAxes | None = None,
    ) -> None:
        super().__init__()
        self.frames = spec.frames
        self.time_first = clip_axes == "tchw"
        self.model = model
        self.objective = objective
        self.needs_pairs = False
        """Whether the model fails on a batch of one, as it does if a bare `squeeze()` takes that axis too."""
        self.takes_pixels = spec.layout == "uint8_nhwc"
        self.swaps_channels = preprocessing.channel_order == "bgr" and spec.channels == 3
        self.inner_size = preprocessing.inner_size
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(1, -1, 1, 1))
        self.register_buffer("scale", 1 / (255 * torch.tensor(preprocessing.std).view(1, -1, 1, 1)))

    def forward(self, pixels: Tensor) -> GraphOutputs:
        if pixels.dtype != self.mean.dtype:  # first, because TensorRT allows nothing else on uint8
            pixels = pixels.to(self.mean.dtype)
        if self.takes_pixels:
            pixels = self._normalised(pixels)
        # Clips of pixels have time before the channels, and normalised clips have it after them.
        if self.frames and self.time_first != self.takes_pixels:
            pixels = pixels.transpose(1, 2).contiguous()
        return self.call_model(pixels)

    def call_model(self, batch: Tensor) -> GraphOutputs:
        """Returns the outputs for a normalised batch."""
        batch = at_inner_size(batch, self.inner_size)
        rows = batch.shape[0]  # while a graph is captured, this is a symbol or a tensor
        if not (self.needs_pairs and isinstance(rows, int) and rows == 1):
            return self._outputs_for(batch)
        of_pair = self._outputs_for(torch.cat([batch, batch]))
        if isinstance(of_pair, Tensor):
            return of_pair[:1]
        return tuple(output[:1] for output in of_pair)

    def _outputs_for(self, batch: Tensor) -> GraphOutputs:
        return self.objective.outputs_of(self.model(batch))

    def _normalised(self, pixels: Tensor) -> Tensor:
        """Normalises pixels, and turns NHWC into NCHW or NTHWC into NTCHW."""
        if self.frames:
            pixels = pixels.flatten(0, 1)
        pixels = pixels.permute(0, 3, 1, 2).contiguous()
        if self.swaps_channels:
            pixels = torch.cat([pixels[:, 2:], pixels[:, 1:2], pixels[:, :1]], dim=1)
        pixels = (pixels - self.mean) * self.scale
        if self.frames:
            pixels = pixels.reshape(-1, self.frames, *pixels.shape[1:])
        return pixels


def at_inner_size(batch: Tensor, inner_size: tuple[int, int] | None) -> Tensor:
    """Resizes a normalised batch to the `inner_size` of its preprocessing, if there is one."""
    return functional.interpolate(batch, inner_size, mode="bilinear") if inner_size else batch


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
