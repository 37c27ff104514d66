"""The captured network with fake quantizers: what calibration measures, PACT trains and lowering reads."""

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from deploykit.config.schema import Recipe
from deploykit.core.precision import Target
from deploykit.errors import ModelError
from deploykit.quant.folding import fold
from deploykit.quant.layer import Layer
from deploykit.quant.pact import Quantizer, Site
from deploykit.quant.placement import place
from deploykit.quant.smoothing import add_gains
from deploykit.quant.widths import matching, widths_of


class Simulation(nn.Module):
    """Computes in float until `use` picks a target."""

    def __init__(self, program: ExportedProgram, recipe: Recipe) -> None:
        super().__init__()
        self.body = fold(program)
        if not self.layers:
            raise ModelError("The model has no convolution or linear layer to quantize; use --quant none.")
        self.widths = widths_of([layer.name for layer in self.layers], recipe)
        for layer in self.layers:
            layer.bits = self.widths[layer.name].weights
        place(self.body, {name: widths.activations for name, widths in self.widths.items()})
        add_gains(self.body)
        self.in_float = {name for pattern in recipe.keep_float for name in matching(pattern, self.widths, "keep_float")}
        """The layers that are not quantized. A change takes effect at the next `use`."""
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.body(x.to(self.device))
        return logits

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def layers(self) -> list[Layer]:
        return [module for module in self.modules() if isinstance(module, Layer)]

    @property
    def sites(self) -> list[Site]:
        return [module for module in self.modules() if isinstance(module, Site)]

    @property
    def quantizers(self) -> list[Quantizer]:
        return [module for module in self.modules() if isinstance(module, Quantizer)]

    def use(self, target: Target | None) -> None:
        """Simulates this target's integers, or float for None."""
        for module in self.modules():
            if isinstance(module, Layer):
                module.target = None if module.name in self.in_float else target
            elif isinstance(module, Site):
                module.target = None if module.serves <= self.in_float else target

    def move(self, device: torch.device) -> None:
        """Like `to`, and also for the tensors that the graph creates: capture bakes their device in."""
        self.to(device)
        for node in self.body.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", device)
        self.body.recompile()
