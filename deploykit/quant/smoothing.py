"""Gives a transformer's activations a gain for each channel, so that equalization can reach them.

A layer norm, a GELU or attention lies before each linear layer there, and no factor can be folded through those.
The multiplication stays in the graph, where engines fuse it into the quantizer after it.
The idea is that of SmoothQuant (Xiao et al. 2023).
"""

import torch
from torch import Tensor, fx, nn

from deploykit.quant.folding import attach, layer_of, submodule_of
from deploykit.quant.pact import Site


class Gain(nn.Module):
    """Multiplies each channel, on the last axis, by a factor that equalization sets."""

    gain: Tensor

    def __init__(self, name: str, channels: int) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("gain", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain


def add_gains(module: fx.GraphModule) -> None:
    """Inserts a `Gain` before each site that only linear layers on tokens read."""
    for node in list(module.graph.nodes):
        if not isinstance(submodule_of(module, node), Site):
            continue
        (source,) = node.all_input_nodes
        layers = [layer_of(module, user) for user in node.users]
        readers = [layer for layer in layers if layer and not layer.is_conv]
        if len(readers) == len(node.users) and source.meta["val"].ndim > 2:
            gain = Gain(f"{readers[0].name}:input", readers[0].weight.shape[1])
            name = attach(module, f"gain {readers[0].name}", gain)
            with module.graph.inserting_before(node):
                scaled = module.graph.call_module(name, (source,))
            node.replace_input_with(source, scaled)
    module.recompile()
