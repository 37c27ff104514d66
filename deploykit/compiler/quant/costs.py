"""What each layer costs in time, and which layers are not worth quantizing for that."""

from collections.abc import Mapping

import torch
from torch import Tensor

from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.simulation import Simulation

# Moving a value takes about as long as this many multiply-adds. That is all the time of a depthwise or a linear layer.
_COST_OF_AN_ACTIVATION = 20
_COST_OF_A_WEIGHT = 4

_LEAST_SHARE_OF_NOISE = 0.05
_LEAST_NOISE_FOR_ITS_COST = 8  # no layer of a ResNet comes near this
_MOST_SHARE_OF_COST = 0.1
_SMALL_SHARE_OF_COST = 0.01


@torch.no_grad()
def layer_costs(simulation: Simulation, batch: Tensor) -> dict[str, float]:
    """Estimates each layer's time for one input, in multiply-adds. Unlike a timing, it is the same at every export."""
    costs = {}

    def count(layer: Layer, x: Tensor, output: Tensor) -> None:
        arithmetic = output.numel() * layer.weight[0].numel()
        traffic = _COST_OF_AN_ACTIVATION * (x.numel() + output.numel())
        costs[layer.name] = (arithmetic + traffic) / len(batch) + _COST_OF_A_WEIGHT * layer.weight.numel()

    simulation.observe(batch, simulation.layers, count)
    return costs


def by_noise_for_cost(sensitivity: Mapping[str, float], costs: Mapping[str, float]) -> list[str]:
    """Orders layers by the variance that leaving them in float removes, for each unit of time that it costs."""
    return sorted(sensitivity, key=lambda name: (-(sensitivity[name] ** 2) / costs[name], name))


def cheap_and_sensitive(sensitivity: Mapping[str, float], costs: Mapping[str, float]) -> list[str]:
    """Returns the layers that make much of the network's noise in little of its time."""
    noise, total_cost = sum(value**2 for value in sensitivity.values()), sum(costs.values())
    chosen: list[str] = []
    spent = 0.0
    for name in by_noise_for_cost(sensitivity, costs):
        own_noise, share_of_cost = sensitivity[name] ** 2, costs[name] / total_cost
        stands_out = own_noise > noise * max(_LEAST_SHARE_OF_NOISE, _LEAST_NOISE_FOR_ITS_COST * share_of_cost)
        if stands_out and spent + share_of_cost <= _MOST_SHARE_OF_COST:
            chosen.append(name)
            noise -= own_noise
            spent += share_of_cost
    return chosen


@torch.no_grad()
def single_pixel_convolutions(simulation: Simulation, batch: Tensor, costs: Mapping[str, float]) -> list[str]:
    """Returns the small convolutions that read one pixel, as those of squeeze-excite do.

    They gain nothing from int8. OpenVINO also rounds them otherwise for a lone input than for a batch.
    """
    found = []

    def look(layer: Layer, x: Tensor, _: Tensor) -> None:
        is_small = costs[layer.name] < _SMALL_SHARE_OF_COST * sum(costs.values())
        if layer.is_conv and x[0, 0].numel() == 1 and is_small:
            found.append(layer.name)

    simulation.observe(batch, simulation.layers, look)
    return found
