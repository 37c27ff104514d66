"""Widens the thresholds whose rounding noise hardly reaches the answer.

Calibration sees few inputs, and a deep feature that none of them excites would be clipped on the first photo that
does. Deep layers also tolerate a coarser step best. One backward pass tells which activations can afford the room.
"""

import statistics

import torch
from torch import Tensor

from deploykit.common.core.precision import Target
from deploykit.compiler.quant.pact import Quantizer, Site
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.smoothing import quantizers_behind_gains


def add_headroom(simulation: Simulation, batch: Tensor, target: Target, most: float, deep_noise: float = 1) -> None:
    """Widens each threshold by up to `most` times, while its noise stays below the average quantizer's.

    In the later half of the network, a quantizer behind a gain may have `deep_noise` times that. Its channels were
    evened out by their peaks on the same inputs, so any of them may overflow it on others.
    """
    noise = _noise_in_margin(simulation, batch, target)
    noise = {quantizer: own for quantizer, own in noise.items() if quantizer.bits == 8}  # fewer have none to spare
    in_float = simulation.float_layers(target)
    in_use = {site.quantizer for site in simulation.sites if site.applies(target, in_float)}
    average = statistics.fmean([own for quantizer, own in noise.items() if quantizer in in_use] or [0])
    behind_gains = quantizers_behind_gains(simulation.body)
    for position, (quantizer, own) in enumerate(noise.items()):
        allowed = average
        if quantizer in behind_gains and 2 * position >= len(noise):
            allowed *= deep_noise
        if not quantizer.bounded and own < allowed:
            factor = min(most, (allowed / own) ** 0.5) if own else most
            quantizer.set_thresholds(*(threshold * factor for threshold in quantizer.thresholds))


def _noise_in_margin(simulation: Simulation, batch: Tensor, target: Target) -> dict[Quantizer, float]:
    """Estimates, to first order, the variance that each quantizer adds to the objective's margin."""
    tensors: dict[Quantizer, Tensor] = {}

    def keep(site: Site, x: Tensor, _: Tensor) -> None:
        tensors.setdefault(site.quantizer, x.requires_grad_())  # in float, a site returns its input

    with torch.enable_grad():
        outputs = simulation.observe(batch.clone(), simulation.sites, keep)
        gradients = simulation.margin_gradients(outputs, list(tensors.values()))
    noise = {}
    for (quantizer, x), gradient in zip(tensors.items(), gradients, strict=True):
        # Zero lies on the grid, so a ReLU's zeros have no error.
        squared_gradient = float((gradient * (x != 0)).square().sum())
        noise[quantizer] = squared_gradient * quantizer.grid(target).scale ** 2 / 12  # the variance of a uniform error
    return noise
