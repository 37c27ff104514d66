"""A convolution or linear layer with quantized weights, and the batch norm that follows it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deploykit.common.core.precision import TARGETS, Target
from deploykit.compiler.quant.grids import FEW_BITS, round_to_odd, weight_limit
from deploykit.compiler.quant.rounding import round_with_feedback

_SMALLEST_SCALE = 1e-20
_LARGEST_BIAS_CODE = 2**30  # leaves the int32 accumulator room for the products


class Norm(nn.Module):
    """A batch norm of any rank. Frozen, it is a fixed affine map; `live`, it trains on batch statistics."""

    mean: Tensor
    var: Tensor

    def __init__(
        self, name: str, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, eps: float
    ) -> None:
        super().__init__()
        self.name = name
        self.weight = nn.Parameter(torch.ones_like(mean) if weight is None else weight.clone())
        self.bias = nn.Parameter(torch.zeros_like(mean) if bias is None else bias.clone())
        self.register_buffer("mean", mean.clone())
        self.register_buffer("var", var.clone())
        self.eps = eps
        self.live = False

    @property
    def uses_batch(self) -> bool:
        return self.live and self.training

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.batch_norm(x, self.mean, self.var, self.weight, self.bias, self.uses_batch, eps=self.eps)


class Integers(NamedTuple):
    """A layer with its norm folded in: the weight is `codes * scale`, with one scale for each output channel."""

    codes: Tensor
    scale: Tensor
    bias: Tensor
    bias_scale: Tensor
    """The step of the CPU's int32 bias. On that target `bias` is a whole number of them."""


class Layer(nn.Module):
    """Weights are quantized before the norm. With a scale for each channel, folding it in later is exact."""

    clip_share: Tensor
    """For each output channel, its threshold over its `weight_size`, so that the threshold follows training."""
    input_mean: Tensor
    bias_correction: Tensor
    """For each target, what is added to the output while the layer is quantized; see `bias_correction.py`."""
    input_scale: Callable[[Target], float]
    """The step of the quantizer in front of it. Set by placement."""

    def __init__(
        self, name: str, op: Callable[..., Tensor], options: dict[str, Any], weight: Tensor, bias: Tensor | None
    ) -> None:
        super().__init__()
        self.name = name
        self.op = op
        self.options = options
        self.groups: int = options.get("groups", 1)
        self.bits = 8
        self.target: Target | None = None
        self.norm: Norm | None = None
        self.weight = nn.Parameter(weight.clone(memory_format=torch.contiguous_format))
        self.bias = nn.Parameter(weight.new_zeros(len(weight)) if bias is None else bias.clone())
        self.register_buffer("clip_share", weight.new_full((len(weight),), torch.nan))
        self.register_buffer("input_mean", weight.new_zeros(weight.shape[1] * self.groups))
        self.register_buffer("bias_correction", weight.new_zeros(len(TARGETS), len(weight)))

    @property
    def is_conv(self) -> bool:
        return self.weight.ndim > 2

    @property
    def is_depthwise(self) -> bool:
        return self.weight.shape[1] == 1

    def other_axes(self, x: Tensor) -> list[int]:
        """Returns every axis of an input except that of its channels."""
        channels = 1 if self.is_conv else x.ndim - 1
        return [axis for axis in range(x.ndim) if axis != channels]

    def per_channel(self, values: Tensor) -> Tensor:
        """Shapes one value for each output channel to broadcast over the weight."""
        return values.view(-1, *[1] * (self.weight.ndim - 1))

    def weight_size(self) -> Tensor:
        """Measures each output channel's weights: with many levels by the largest, and with few by the typical one."""
        magnitudes = self.weight.detach().abs()
        axes = tuple(range(1, self.weight.ndim))
        if self.bits <= FEW_BITS:
            return magnitudes.mean(axes).clamp(min=1e-12)
        return magnitudes.amax(axes).clamp(min=1e-12)

    def forward(self, x: Tensor) -> Tensor:
        if self.target and not self.training:  # exactly what is lowered
            codes, scale, folded_bias, _ = self.integers(self.target)
            rounded = codes * self.per_channel(scale)
            if torch.is_grad_enabled():  # some loops train in evaluation mode, to hold the norms still
                gain, exact_bias = self._folded(self.bias)
                rounded = _with_gradient_of(rounded, self.weight * self.per_channel(gain))
                folded_bias = _with_gradient_of(folded_bias, exact_bias)
            return self.apply_to(x, rounded, folded_bias)

        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if self.target:  # gradients pass straight through the rounding
            _, _, error = self._rounded(self.target)
            weight = weight + error
            bias = bias - self._mean_shift(error)
        if self.norm and self.norm.uses_batch:
            self.bias_correction.zero_()  # the new statistics take in any mean error
            normed: Tensor = self.norm(self.apply_to(x, weight, bias))
            return normed
        gain, bias = self._folded(bias, self.target)
        if self.norm:
            weight = weight * self.per_channel(gain)
        return self.apply_to(x, weight, bias)

    def apply_to(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Runs the layer's operator with these tensors in place of its own."""
        if weight.ndim == 4:  # twice as fast on a CPU
            weight = weight.to(memory_format=torch.channels_last)
        return self.op(x, weight, bias, **self.options)

    @torch.no_grad()
    def floats(self) -> tuple[Tensor, Tensor]:
        """Returns the float weight and bias, with the norm folded in."""
        gain, bias = self._folded(self.bias)
        return self.weight * self.per_channel(gain), bias.detach()

    @torch.no_grad()
    def integers(self, target: Target) -> Integers:
        """Returns the weight and the bias as the target's graph stores them, with the norm folded in."""
        codes, scale, error = self._rounded(target)
        gain, bias = self._folded(self.bias - self._mean_shift(error), target)
        # Few levels are spread over the whole safe range: the same weights, and a finer step for the bias.
        spread = weight_limit(8, target) // weight_limit(self.bits, target)
        exact = scale * gain.abs() / spread
        # A channel whose norm has all but switched it off has a scale too small to store, or to carry its bias.
        scale = exact.clamp(min=_SMALLEST_SCALE)
        input_scale = self.input_scale(target)
        if target == "cpu":
            scale = torch.maximum(scale, bias.abs() / (input_scale * _LARGEST_BIAS_CODE))
            bias = (bias / (input_scale * scale)).round() * (input_scale * scale)
        codes = codes.mul_(self.per_channel(gain.sign() * spread * (exact / scale))).round_()
        return Integers(codes, scale, bias, input_scale * scale)

    @torch.no_grad()
    def _rounded(self, target: Target) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the weight's integers, each output channel's scale, and the rounding error of each weight."""
        limit = weight_limit(self.bits, target)
        scale = self.clip_share * self.weight_size() / limit
        rounding = round_to_odd if self.bits <= FEW_BITS else round_with_feedback
        codes = rounding(self.weight / self.per_channel(scale), limit)
        return codes, scale, (codes * self.per_channel(scale)).sub_(self.weight)

    def _mean_shift(self, error: Tensor) -> Tensor:
        """Bias correction: what the weights' rounding error adds to each output, on the average input."""
        by_input = error.sum(dim=tuple(range(2, error.ndim))) if self.is_conv else error
        grouped = by_input.reshape(self.groups, -1, error.shape[1])
        return (grouped * self.input_mean.view(self.groups, 1, -1)).sum(dim=2).flatten()

    def _folded(self, bias: Tensor, target: Target | None = None) -> tuple[Tensor, Tensor]:
        """Returns the norm's gain for each output channel, and `bias` after the norm and a target's correction."""
        gain = torch.ones_like(bias)
        if self.norm:
            gain = self.norm.weight * torch.rsqrt(self.norm.var + self.norm.eps)
            bias = (bias - self.norm.mean) * gain + self.norm.bias
        if target:
            bias = bias + self.bias_correction[TARGETS.index(target)]
        return gain, bias


def _with_gradient_of(value: Tensor, exact: Tensor) -> Tensor:
    return value + (exact - exact.detach())
