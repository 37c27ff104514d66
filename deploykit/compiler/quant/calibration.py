"""Chooses each threshold for the least squared error, in one pass over the data and in constant memory."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from deploykit.common.core.precision import Target
from deploykit.compiler.quant.grids import FEW_BITS, activation_grid, round_to_odd, weight_limit
from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.pact import SMALLEST_THRESHOLD, Quantizer, Site
from deploykit.compiler.quant.simulation import Simulation
from deploykit.errors import ModelError

_BINS = 8192
_SAMPLED_VALUES = 2**18  # of each batch; counting them all would take longer than the network does
_CANDIDATES = torch.logspace(0, -2, 96, dtype=torch.float64)  # shares of the observed extreme


class Histogram:
    """Counts values between -reach and reach. When a larger one comes, the reach doubles and bins merge."""

    def __init__(self) -> None:
        self.counts = torch.zeros(_BINS, dtype=torch.float64)
        self.reach = SMALLEST_THRESHOLD
        self.least = self.most = 0.0
        self._batches = 0

    def add(self, values: Tensor) -> None:
        """Records the extremes of a batch, and counts a sample of its values."""
        # In memory order, so that a channels-last tensor is not copied.
        flat = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True)).flatten()
        least, most = (float(extreme) for extreme in torch.aminmax(flat))
        if not -torch.inf < least <= most < torch.inf:
            raise ModelError("The float model computes NaN or infinity on the calibration images; check its weights.")
        self.least = min(self.least, least)
        self.most = max(self.most, most)
        while max(most, -least) > self.reach:
            self.counts = nn.functional.pad(self.counts.view(-1, 2).sum(dim=1), (_BINS // 4, _BINS // 4))
            self.reach *= 2
        step = _sampling_step(len(flat))
        # The start moves on with each batch, because a transformer's outliers lie at the same few places in every one.
        self.counts += step * self._count(flat[self._batches % step :: step]).cpu()
        self._batches += 1

    def _count(self, values: Tensor) -> Tensor:
        """Counts as `torch.histc` does, in less than half of its time.

        The two round differently, so about one value in 10,000, on the edge of a bin, falls into the next one.
        """
        bins = (values.float() * (_BINS / (2 * self.reach))).add_(_BINS // 2).clamp_(0, _BINS - 1)
        return torch.bincount(bins.int(), minlength=_BINS)

    def best_thresholds(self, quantizer: Quantizer, target: Target) -> tuple[float, float]:
        """Returns the low and the high threshold that quantize the counted values with the least squared error."""
        centres = (torch.arange(_BINS, dtype=torch.float64) + 0.5) * (2 * self.reach / _BINS) - self.reach
        values, counts = centres[self.counts > 0], self.counts[self.counts > 0]

        def best(pairs: list[tuple[float, float]]) -> tuple[float, float]:
            grids = torch.tensor([activation_grid(*pair, quantizer.bits, target) for pair in pairs])
            scale, lowest, highest = grids.double().T[..., None]
            errors = ((values / scale).round().clamp(lowest, highest) * scale - values).square() @ counts
            return pairs[int(errors.argmin())]

        low = min(self.least, -SMALLEST_THRESHOLD) if quantizer.signed else 0.0
        high = max(self.most, SMALLEST_THRESHOLD)
        shares = _CANDIDATES.tolist()
        chosen = best([(low * share, high * share) for share in shares])
        if quantizer.signed:  # the two tails differ, so refine each with the other held
            chosen = best([(low * share, chosen[1]) for share in shares])
            chosen = best([(chosen[0], high * share) for share in shares])
            if math.isclose(-chosen[0], chosen[1], rel_tol=1e-4):
                # Pixels around a mean of 0.5 would all fall halfway between two levels, where engines round apart.
                chosen = (chosen[0] * 1.0005, chosen[1] * 1.0005)
        return chosen


def _sampling_step(length: int) -> int:
    """Returns a step that shares no factor with any axis of the flattened tensor, so that it visits every channel."""
    step = max(1, length // _SAMPLED_VALUES)
    while math.gcd(step, length) != 1:
        step += 1
    return step


@torch.no_grad()
def calibrate(simulation: Simulation, batches: Iterable[Tensor], target: Target) -> None:
    """Sets every activation's thresholds, and the mean inputs that bias correction needs."""
    histograms = {quantizer: Histogram() for quantizer in simulation.quantizers}
    counts = dict.fromkeys(simulation.layers, 0)
    observed: set[Quantizer] = set()

    def record(module: Layer | Site, x: Tensor, _: Tensor) -> None:
        if isinstance(module, Layer):
            counts[module] += len(x)
            module.input_mean += (x.mean(dim=module.other_axes(x)) - module.input_mean) * (len(x) / counts[module])
        elif module.quantizer not in observed:  # its later sites see the same tensor, or values selected from it
            observed.add(module.quantizer)
            histograms[module.quantizer].add(x)

    for batch in batches:
        observed.clear()
        simulation.observe(batch, simulation.layers_and_sites, record)
    for quantizer, histogram in histograms.items():
        quantizer.set_thresholds(*histogram.best_thresholds(quantizer, target))


@torch.no_grad()
def fit_weight_thresholds(simulation: Simulation, target: Target) -> None:
    """Chooses a weight threshold for each output channel. That needs no data, so tables do not store the result."""
    for layer in simulation.layers:
        limit = weight_limit(layer.bits, target)
        weight = layer.weight.flatten(1)
        largest = weight.abs().amax(dim=1).clamp(min=1e-12)
        has_few_bits = layer.bits <= FEW_BITS
        least_share, count = (0.1, 46) if has_few_bits else (0.8, 9)
        shares = torch.linspace(1, least_share, count, device=weight.device)
        errors = []
        for share in shares:
            scale = (largest * share / limit)[:, None]
            if has_few_bits:
                codes = round_to_odd(weight / scale, limit)
            else:
                codes = (weight / scale).clamp_(-limit, limit).round_()
            errors.append(codes.mul_(scale).sub_(weight).norm(dim=1))
        best_shares = shares[torch.stack(errors).argmin(dim=0)]
        layer.clip_share.copy_(best_shares * (largest / layer.weight_size()))
