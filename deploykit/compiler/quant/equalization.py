"""Evens out the channels of an activation, since they must all share one scale.

Between two layers with only a ReLU or a max-pool in between, dividing a channel by a positive factor in the first
and multiplying it back in the second changes nothing in float. Elsewhere a `Gain` stands in for the first.

A channel that stands out above the rest hands half of its excess, on a log scale, to the weights that read it, and
more where those weights are small. Quiet channels may be quiet only on the calibration images, so they are raised
only where large weights show that they matter. A depthwise convolution has a scale for each of its inputs, so it
takes any factor at no cost.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, fx

from deploykit.compiler.quant.folding import layer_of, op_of, submodule_of
from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.pact import Site
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.smoothing import Gain

aten = torch.ops.aten
_COMMUTING = (aten.relu, aten.max_pool1d, aten.max_pool2d, aten.max_pool3d)
_TYPICAL = 0.75  # the quantile of the channels' peaks above which a channel stands out
_USUAL_SPREAD = 4  # weights that are within this factor of the median channel's say nothing
_MOST_RAISED = 16


def readers_by_source(simulation: Simulation) -> dict[Layer | Gain, list[Layer]]:
    """Finds the modules whose output can be rescaled, each with the layers that read it."""
    groups: dict[Layer | Gain, list[Layer]] = {}
    for node in simulation.body.graph.nodes:
        source = submodule_of(simulation.body, node)
        if not isinstance(source, Layer | Gain):
            continue
        readers = _readers(simulation.body, node)
        alike = [reader for reader in readers if reader and reader.is_conv == source.is_conv]
        if alike and len(alike) == len(readers):
            groups[source] = alike
    return groups


def _readers(body: fx.GraphModule, node: fx.Node) -> list[Layer | None]:
    """Lists what reads a node, looking through sites, ReLUs and max-pools. A reader that is not a layer is None."""
    found: list[Layer | None] = []
    for user in node.users:
        if isinstance(submodule_of(body, user), Site) or op_of(user) in _COMMUTING:
            found += _readers(body, user)
        else:
            found.append(layer_of(body, user))
    return found


@torch.no_grad()
def measure_factors(simulation: Simulation, batches: Iterable[Tensor]) -> dict[str, list[float]]:
    """Returns, by the name of each module that can be rescaled, the factor to divide each of its channels by."""
    groups = readers_by_source(simulation)
    if not groups:
        return {}
    peaks = {readers[0]: torch.zeros_like(readers[0].input_mean) for readers in groups.values()}

    def record(reader: Layer, x: Tensor, _: Tensor) -> None:
        peaks[reader] = torch.maximum(peaks[reader], x.abs().amax(dim=reader.other_axes(x)))

    for batch in batches:
        simulation.observe(batch, peaks, record)
    return {source.name: rounded(_factor(peaks[readers[0]], readers)) for source, readers in groups.items()}


def rounded(values: Tensor) -> list[float]:
    """Rounds to the three digits that a calibration table stores."""
    return [float(f"{value:.3g}") for value in values.tolist()]


def _factor(peak: Tensor, readers: list[Layer]) -> Tensor:
    """Chooses each channel's factor from its largest magnitude, by the rules at the top of this file."""
    size = peak / torch.maximum(peak.quantile(_TYPICAL), peak.max() / 1024).clamp(min=1e-12)
    loud, quiet = size.clamp(min=1), size.clamp(1e-6, 1)
    if all(reader.is_depthwise for reader in readers):
        return loud * quiet.sqrt().clamp(min=1 / _MOST_RAISED)
    weights = torch.stack([_size_by_input(reader) for reader in readers]).amax(dim=0).clamp(min=1e-12)
    weights = weights / torch.maximum(weights[peak >= peak.median()].median(), weights.median())
    small, large = (weights * _USUAL_SPREAD).clamp(max=1), (weights / _USUAL_SPREAD).clamp(min=1)
    return torch.minimum(loud, (loud / small).sqrt()) * torch.maximum(quiet, 1 / large)


def _size_by_input(layer: Layer) -> Tensor:
    """Returns, for each input channel, the root mean square of the weights that read it."""
    grouped = layer.weight.reshape(layer.groups, -1, layer.weight.shape[1], layer.weight[0, 0].numel())
    return grouped.square().mean(dim=(1, 3)).sqrt().flatten()


@torch.no_grad()
def equalize(simulation: Simulation, factors: dict[str, list[float]]) -> None:
    """Divides each source's channels by their factors, and multiplies the weights that read them by the same."""
    for source, readers in readers_by_source(simulation).items():
        factor = readers[0].bias.new_tensor(factors.get(source.name) or [1] * len(readers[0].input_mean))
        if isinstance(source, Gain):
            source.gain.div_(factor)
        elif source.norm:
            source.norm.weight.div_(factor)
            source.norm.bias.div_(factor)
        else:
            source.weight.div_(source.per_channel(factor))
            source.bias.div_(factor)
        for reader in readers:
            by_group = factor.view(reader.groups, 1, -1).expand(-1, len(reader.weight) // reader.groups, -1)
            kernel_axes = [1] * (reader.weight.ndim - 2)
            reader.weight.mul_(by_group.reshape(*reader.weight.shape[:2], *kernel_axes))
