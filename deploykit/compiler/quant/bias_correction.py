"""Corrects each layer's bias for the mean error of its output, with all the layers before it quantized.

Rounding an activation is not unbiased where most values lie within a step or two of zero, as they do after a SiLU or
a hard-swish. One pass corrects all layers in order: each output is moved onto the float model's mean before the next
layer reads it. That is done for each input by itself, and the moves are then averaged robustly, since a single photo
with huge activations would otherwise shift the answers for all the others.

The correction can also do harm. Where clipping has weakened a signal, the later layers get less inhibition and so
recover, and restoring their means takes that away. It costs a ResNet accuracy and ruins DETR, so its caller checks it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from deploykit.common.core.precision import TARGETS, Target
from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.simulation import Simulation

_TRIMMED = 0.1  # of the inputs, at each end


@torch.no_grad()
def correct_biases(simulation: Simulation, batches: Iterable[Tensor]) -> None:
    """Sets each layer's `bias_correction` for both targets."""
    in_float: dict[Layer, Tensor] = {}
    # For each batch, the mean error of the layer's output, with a row for each input and a column for each channel.
    errors: dict[tuple[Layer, Target], list[Tensor]] = {}

    def record(layer: Layer, _: Tensor, output: Tensor) -> None:
        in_float[layer] = _means(layer, output)

    def correct(layer: Layer, _: Tensor, output: Tensor) -> None:
        if layer.target:
            error = _means(layer, output) - in_float[layer]
            errors.setdefault((layer, layer.target), []).append(error.flatten(1))
            output.sub_(error)

    for batch in batches:
        simulation.observe(batch, simulation.layers, record)
        for target in TARGETS:
            with simulation.simulating(target):
                simulation.observe(batch, simulation.layers, correct)
    for (layer, target), of_batches in errors.items():
        layer.bias_correction[TARGETS.index(target)] = -_robust_mean(torch.cat(of_batches))


def _means(layer: Layer, output: Tensor) -> Tensor:
    """Averages over the pixels or the tokens."""
    axes = layer.other_axes(output)[1:]
    return output.mean(axes, keepdim=True) if axes else output.clone()


def _robust_mean(errors: Tensor) -> Tensor:
    """Takes the winsorized mean of each column, and shrinks it to 0 as far as chance alone could explain it."""
    ordered = errors.sort(dim=0).values
    trimmed = int(_TRIMMED * len(errors))
    errors = errors.clamp(ordered[trimmed], ordered[-1 - trimmed])
    mean = errors.mean(dim=0)
    by_chance = errors.var(dim=0, correction=0) / len(errors)
    return mean * (1 - by_chance / mean.square().clamp(min=1e-24)).clamp(min=0)
