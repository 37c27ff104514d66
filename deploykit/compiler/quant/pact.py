"""PACT (Choi et al. 2018): an activation is clipped at a learned threshold, then rounded.

    y = round(clip(x, low, high) / scale) * scale

Rounding passes gradients straight through, so

    dy/dx    = 1 where low < x < high
    dy/dhigh = 1 where x >= high
    dy/dlow  = 1 where x < low

and each is 0 elsewhere. After a ReLU `low` is fixed at 0, which is the paper's form. Elsewhere it is learned too.
"""

from typing import Any

import torch
from torch import Tensor, nn

from deploykit.common.core.precision import Target
from deploykit.compiler.quant.grids import Grid, activation_grid, activation_grid_on_device

aten = torch.ops.aten
SMALLEST_THRESHOLD = 1e-3


class _ClipAndRound(torch.autograd.Function):
    """For a CPU, where kernels that take plain numbers are the fastest."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: Tensor, high: Tensor, grid: Grid) -> Tensor:
        ctx.save_for_backward(x)
        ctx.bounds = (float(low), float(high))
        return (x / grid.scale).clamp_(grid.lowest, grid.highest).round_().mul_(grid.scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor, None]:
        (x,) = ctx.saved_tensors
        low, high = ctx.bounds
        # These two kernels mask in one pass each, several times faster than comparing and multiplying.
        inside = aten.hardtanh_backward(grad, x, low, high)
        just_below_high = float(torch.nextafter(torch.tensor(high, dtype=x.dtype), torch.tensor(low, dtype=x.dtype)))
        above = aten.threshold_backward(grad, x, just_below_high).sum()
        below = aten.hardtanh_backward(grad, x, -torch.inf, low).sum() if ctx.needs_input_grad[1] else None
        return inside, below, above, None


class _ClipAndRoundOnDevice(torch.autograd.Function):
    """The same for a GPU. Reading a threshold as a number would make the host wait for the device at every layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: Tensor, high: Tensor, grid: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        scale, lowest, highest = grid
        ctx.save_for_backward(x, low, high)
        return (x / scale).clamp_(lowest, highest).round_().mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor, None]:
        x, low, high = ctx.saved_tensors
        is_above = x >= high
        below = (grad * (x < low)).sum() if ctx.needs_input_grad[1] else None
        return grad.masked_fill((x <= low) | is_above, 0), below, (grad * is_above).sum(), None


class Quantizer(nn.Module):
    """The thresholds of one activation. They are NaN until calibration or a table sets them."""

    def __init__(self, name: str, signed: bool, bounded: bool = False, bits: int = 8) -> None:
        super().__init__()
        self.name = name
        self.signed = signed
        self.bounded = bounded
        """Whether the values have a hard limit, as pixels and the output of a ReLU6 do."""
        self.bits = bits
        self.low = nn.Parameter(torch.tensor(torch.nan if signed else 0.0), requires_grad=signed)
        self.high = nn.Parameter(torch.tensor(torch.nan))

    @property
    def thresholds(self) -> tuple[float, float]:
        return self.low.item(), self.high.item()

    @torch.no_grad()
    def set_thresholds(self, low: float, high: float) -> None:
        self.low.fill_(low)
        self.high.fill_(high)
        self.keep_valid()

    def keep_valid(self) -> None:
        """Keeps zero on the grid and the scale positive. Through `data`, so that it may come between two passes."""
        if self.signed:
            self.low.data.clamp_(max=-SMALLEST_THRESHOLD)
        else:
            self.low.data.zero_()
        self.high.data.clamp_(min=SMALLEST_THRESHOLD)

    def grid(self, target: Target) -> Grid:
        return activation_grid(*self.thresholds, self.bits, target)

    def scale(self, target: Target) -> float:
        return self.grid(target).scale

    def forward(self, x: Tensor, target: Target) -> Tensor:
        if x.device.type != "cpu":
            return self.forward_on_device(x, target)
        result: Tensor = _ClipAndRound.apply(x.float(), *self._bounds(target), self.grid(target))
        return result

    def forward_on_device(self, x: Tensor, target: Target) -> Tensor:
        grid = activation_grid_on_device(self.low.detach(), self.high.detach(), self.signed, self.bits, target)
        result: Tensor = _ClipAndRoundOnDevice.apply(x.float(), *self._bounds(target), grid)
        return result

    def _bounds(self, target: Target) -> tuple[Tensor, Tensor]:
        """Returns the clipping range. A GPU's grid is symmetric, so there the wider threshold sets both ends."""
        if self.signed and target == "gpu":
            reach = torch.maximum(self.high, -self.low)
            return -reach, reach
        return self.low, self.high


class Site(nn.Module):
    """A place in the graph where a quantizer applies, on the targets whose kernels want integers there.

    Of the sites that share a quantizer only the first owns it, so that no tensor is twice in a `state_dict`.
    """

    quantizer: Quantizer

    def __init__(self, quantizer: Quantizer, targets: tuple[Target, ...], owns_it: bool) -> None:
        super().__init__()
        if owns_it:
            self.quantizer = quantizer
        else:
            vars(self)["quantizer"] = quantizer
        self.targets = targets
        self.target: Target | None = None
        self.serves: set[str] = set()
        """The layers that need it. It is left out once they all stay in float."""

    def applies(self, target: Target, in_float: frozenset[str]) -> bool:
        """Says whether a target quantizes here, if the layers `in_float` are left unquantized."""
        return target in self.targets and not self.serves <= in_float

    def forward(self, x: Tensor) -> Tensor:
        if self.target is None:
            return x
        result: Tensor = self.quantizer(x, self.target)
        return result
