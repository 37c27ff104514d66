"""Wraps a user's model so that it takes what a bundle's graphs take, and returns what they return."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from deploykit.common.core.inputs import ClipAxes, InputSpec, Pixels
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.compiler.objectives.base import GraphOutputs, Objective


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
            return self.objective.outputs_of(self.model(batch))
        of_pair = self.objective.outputs_of(self.model(torch.cat([batch, batch])))
        if isinstance(of_pair, Tensor):
            return of_pair[:1]
        return tuple(output[:1] for output in of_pair)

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


def graph_input(pixels: Pixels, spec: InputSpec, preprocessing: Preprocessing) -> Tensor:
    """Converts a front end's pixels to what a `Network` takes."""
    if spec.layout == "uint8_nhwc":
        return torch.tensor(pixels)
    return torch.tensor(preprocessing.normalise(pixels))
