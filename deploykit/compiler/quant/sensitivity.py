"""What quantizing each layer does to the answer, and what each quantizer sees.

Trying each layer alone would take a pass over the data for each. To first order, an error e in a tensor moves the
objective's margin by g . e, where g is the margin's gradient; one backward pass gives g everywhere. For a classifier,
the margin is the lead of the best class over the second.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from deploykit.common.core.precision import Target
from deploykit.compiler.quant.calibration import Histogram
from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.pact import Site
from deploykit.compiler.quant.simulation import Simulation


@dataclass(frozen=True)
class Profile:
    sensitivity: dict[str, float]
    """For each layer: how far the margin moves when that layer alone is quantized, with all that it needs."""
    histograms: dict[str, Histogram]
    """The values that each quantizer sees, by its name."""


def profile(simulation: Simulation, batches: Iterable[Tensor], target: Target) -> Profile:
    """Measures each layer's sensitivity and each quantizer's values on these batches.

    A network of few bits is measured as quantized, since after its training it no longer works in float.
    """
    squares: dict[str, float] = defaultdict(float)
    histograms: dict[str, Histogram] = defaultdict(Histogram)
    count = 0
    for batch in batches:
        count += len(batch)
        shifts: dict[str, list[Tensor]] = defaultdict(list)
        for module, x, gradient in _gradients(simulation, batch, target):
            if isinstance(module, Site):
                histograms[module.quantizer.name].add(x)
                if target not in module.targets:
                    continue
            with torch.no_grad():
                effect = gradient * _error(module, x, target)
            # Rows of one input lie together, also where frames or windows have been moved into the first axis.
            row_count = len(batch) if len(effect) % len(batch) == 0 else 1
            rows = effect.reshape(row_count, -1)
            layer_names = module.serves if isinstance(module, Site) else [module.name]
            for name in layer_names:
                shifts[name].append(rows.sum(dim=1))
        for name, parts in shifts.items():
            squares[name] += sum(float(part.square().sum()) for part in parts)
    sensitivity = {layer.name: (squares[layer.name] / count) ** 0.5 for layer in simulation.layers}
    return Profile(sensitivity, dict(histograms))


def _gradients(simulation: Simulation, batch: Tensor, target: Target) -> list[tuple[Layer | Site, Tensor, Tensor]]:
    """Lists each site and layer, with its input and the gradient at its output."""
    calls: list[tuple[Layer | Site, Tensor, Tensor]] = []

    def keep(module: Layer | Site, x: Tensor, output: Tensor) -> Tensor:
        own = output.view_as(output).requires_grad_()  # a site returns its input, which others read too
        calls.append((module, x.detach(), own))
        return own

    with torch.enable_grad(), simulation.simulating(target) if simulation.has_few_bits else nullcontext():
        outputs = simulation.observe(batch, simulation.layers_and_sites, keep)
        gradients = simulation.margin_gradients(outputs, [output for _, _, output in calls])
    return [(module, x, gradient) for (module, x, _), gradient in zip(calls, gradients, strict=True)]


def _error(module: Layer | Site, x: Tensor, target: Target) -> Tensor:
    """Returns how much quantizing this module alone changes its output."""
    if isinstance(module, Site):
        error: Tensor = module.quantizer(x, target) - x
        return error
    codes, scale, bias, _ = module.integers(target)
    weight, exact_bias = module.floats()
    return module.apply_to(x, codes * module.per_channel(scale) - weight, bias - exact_bias)
