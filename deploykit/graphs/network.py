"""Wraps a classifier so that it takes what the bundle's graphs take and returns bare logits."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from deploykit.core.inputs import ClipAxes, InputSpec, Pixels
from deploykit.core.preprocessing import Preprocessing
from deploykit.errors import ModelError


class Network(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(
        self, model: nn.Module, spec: InputSpec, preprocessing: Preprocessing, clip_axes: ClipAxes | None = None
    ) -> None:
        super().__init__()
        self.frames = spec.frames
        self.time_first = clip_axes == "tchw"
        self.model = model
        self.needs_pairs = False
        """Whether the model fails on a batch of one, as it does if a bare `squeeze()` takes that axis too."""
        self.takes_pixels = spec.layout == "uint8_nhwc"
        self.swaps_channels = preprocessing.channel_order == "bgr" and spec.channels == 3
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(1, -1, 1, 1))
        self.register_buffer("scale", 1 / (255 * torch.tensor(preprocessing.std).view(1, -1, 1, 1)))

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.dtype != self.mean.dtype:  # first, because TensorRT allows nothing else on uint8
            pixels = pixels.to(self.mean.dtype)
        if self.takes_pixels:
            pixels = (pixels.flatten(0, 1) if self.frames else pixels).permute(0, 3, 1, 2).contiguous()
            if self.swaps_channels:
                pixels = torch.cat([pixels[:, 2:], pixels[:, 1:2], pixels[:, :1]], dim=1)
            pixels = (pixels - self.mean) * self.scale
            if self.frames:
                pixels = pixels.reshape(-1, self.frames, *pixels.shape[1:])
        if self.frames and self.time_first != self.takes_pixels:
            pixels = pixels.transpose(1, 2).contiguous()
        return self.call_model(pixels)

    def call_model(self, batch: Tensor) -> Tensor:
        """The logits for a normalised batch."""
        rows = batch.shape[0]  # while a graph is captured, this is a symbol or a tensor
        if self.needs_pairs and isinstance(rows, int) and rows == 1:
            return logits_of(self.model(torch.cat([batch, batch])))[:1]
        return logits_of(self.model(batch))


def graph_input(pixels: Pixels, spec: InputSpec, preprocessing: Preprocessing) -> Tensor:
    """A front end's pixels as a `Network` takes them."""
    return torch.tensor(pixels if spec.layout == "uint8_nhwc" else preprocessing.normalise(pixels))


def logits_of(output: object) -> Tensor:
    """Unwraps a dict or a tuple, and refuses what is not a classifier's output."""
    if isinstance(output, Mapping):
        tensors = {key: value for key, value in output.items() if isinstance(value, Tensor)}
        if any("box" in str(key) for key in output) or ("logits" not in tensors and len(tensors) != 1):
            raise ModelError(
                f"The model returns {', '.join(map(str, output))}; only a classifier's logits can be used."
            )
        output = tensors["logits"] if "logits" in tensors else next(iter(tensors.values()))
    elif isinstance(output, tuple | list) and output:
        return logits_of(output[0])
    if not isinstance(output, Tensor):
        raise ModelError(f"The model returns a {type(output).__name__}; only a classifier's logits can be used.")
    if output.ndim > 2 and all(size == 1 for size in output.shape[2:]):
        output = output.flatten(1)
    if output.ndim != 2 or not output.is_floating_point():
        raise ModelError(
            f"The model returns {output.dtype} of shape {tuple(output.shape)}; only classifiers are supported, "
            "with float logits of shape (batch, classes)."
        )
    return output
