"""Evens out the channels of an activation, since they must all share one scale.

Between two layers with only a ReLU or a max-pool in between, dividing a channel by a positive factor in the first
and multiplying it back in the second changes nothing in float. In a transformer a `Gain` stands in for the first.

A channel that stands out above the rest hands half of its excess, on a log scale, to the weights that read it, and
more where those weights are small. Quiet channels may be quiet only on the calibration images, so they are raised
only where large weights show that they matter. A depthwise convolution has a scale for each of its inputs, so it
takes any factor at no cost.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, fx, nn

from deploykit.quant.folding import layer_of, op_of
from deploykit.quant.layer import Layer
from deploykit.quant.pact import Site
from deploykit.quant.simulation import Simulation
from deploykit.quant.smoothing import Gain

aten = torch.ops.aten
_COMMUTING = (aten.relu, aten.max_pool1d, aten.max_pool2d, aten.max_pool3d)
_TYPICAL = 0.75  # the quantile of the channels' peaks above which a channel stands out
_USUAL_SPREAD = 4  # weights that are within this factor of the median channel's say nothing
_MOST_RAISED = 16


def readers_by_source(simulation: Simulation) -> dict[Layer | Gain, list[Layer]]:
    """The modules whose output can be rescaled, each with the layers that read it."""
    body = simulation.body

    def readers(node: fx.Node) -> list[Layer | None]:
        found: list[Layer | None] = []
        for user in node.users:
            is_site = user.op == "call_module" and isinstance(body.get_submodule(str(user.target)), Site)
            found += readers(user) if is_site or op_of(user) in _COMMUTING else [layer_of(body, user)]
        return found

    groups: dict[Layer | Gain, list[Layer]] = {}
    for node in body.graph.nodes:
        source = body.get_submodule(str(node.target)) if node.op == "call_module" else None
        if isinstance(source, Layer | Gain):
            found, is_conv = readers(node), isinstance(source, Layer) and source.is_conv
            alike = [reader for reader in found if reader and reader.is_conv == is_conv]
            if alike and len(alike) == len(found):
                groups[source] = alike
    return groups


@torch.no_grad()
def measure_factors(simulation: Simulation, batches: Iterable[Tensor]) -> dict[str, list[float]]:
    groups = readers_by_source(simulation)
    peaks = {source: torch.zeros_like(readers[0].input_mean) for source, readers in groups.items()}

    def observe(source: Layer | Gain, _: nn.Module, inputs: tuple[Tensor]) -> None:
        (x,) = inputs
        peaks[source] = torch.maximum(peaks[source], x.abs().amax(dim=groups[source][0].other_axes(x)))

    with ExitStack() as hooks:
        for source, readers in groups.items():
            hooks.enter_context(readers[0].register_forward_pre_hook(partial(observe, source)))
        for batch in batches if groups else ():
            simulation(batch)
    return {
        source.name: [float(f"{value:.3g}") for value in _factor(peak, groups[source]).tolist()]  # as a table has them
        for source, peak in peaks.items()
    }


def _factor(peak: Tensor, readers: list[Layer]) -> Tensor:
    size = peak / torch.maximum(peak.quantile(_TYPICAL), peak.max() / 1024).clamp(min=1e-12)
    loud, quiet = size.clamp(min=1), size.clamp(1e-6, 1)
    if all(reader.weight.shape[1] == 1 for reader in readers):
        return loud * quiet.sqrt().clamp(min=1 / _MOST_RAISED)
    weights = torch.stack([_size_by_input(reader) for reader in readers]).amax(dim=0).clamp(min=1e-12)
    weights = weights / torch.maximum(weights[peak >= peak.median()].median(), weights.median())
    small, large = (weights * _USUAL_SPREAD).clamp(max=1), (weights / _USUAL_SPREAD).clamp(min=1)
    return torch.minimum(loud, (loud / small).sqrt()) * torch.maximum(quiet, 1 / large)


def _size_by_input(layer: Layer) -> Tensor:
    """For each input channel, the root mean square of the weights that read it."""
    grouped = layer.weight.reshape(layer.groups, -1, layer.weight.shape[1], layer.weight[0, 0].numel())
    return grouped.square().mean(dim=(1, 3)).sqrt().flatten()


@torch.no_grad()
def equalize(simulation: Simulation, factors: dict[str, list[float]]) -> None:
    for source, readers in readers_by_source(simulation).items():
        factor = readers[0].bias.new_tensor(factors[source.name])
        if isinstance(source, Gain):
            source.gain.div_(factor)
        else:
            last = source.norm or source
            last.weight.div_(factor if source.norm else source.per_channel(factor))
            last.bias.div_(factor)
        for reader in readers:
            by_group = factor.view(reader.groups, 1, -1).expand(-1, len(reader.weight) // reader.groups, -1)
            reader.weight.mul_(by_group.reshape(*reader.weight.shape[:2], *[1] * (reader.weight.ndim - 2)))
