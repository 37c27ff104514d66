"""Gives a layer's input a gain for each channel, where equalization cannot fold a factor into the layer before.

A factor passes through a ReLU, but not through a hard-swish, a SiLU, a layer norm or attention. A multiplication
after them, which the next layer's weights undo, is exact for any of them. It stays in the graph, where engines fuse it
into the quantizer. SmoothQuant (Xiao et al. 2023) does this for transformers.
"""

import torch
from torch import Tensor, fx, nn

from deploykit.compiler.quant.folding import attach, layer_of, op_of, submodule_of
from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.pact import Quantizer, Site

aten = torch.ops.aten


class Gain(nn.Module):
    """Multiplies each channel of a layer's input by a factor that equalization sets."""

    gain: Tensor

    def __init__(self, reader: Layer) -> None:
        super().__init__()
        self.name = f"{reader.name}:input"
        self.is_conv = reader.is_conv
        self._shape = (-1, *[1] * (reader.weight.ndim - 2))
        self.register_buffer("gain", torch.ones(len(reader.input_mean)))

    @property
    def by_channel(self) -> Tensor:
        """The gain, shaped to broadcast over the input."""
        return self.gain.view(self._shape) if self.is_conv else self.gain

    def forward(self, x: Tensor) -> Tensor:
        return x * self.by_channel


def add_gains(module: fx.GraphModule) -> None:
    """Inserts a `Gain` before each site that only layers read, unless it would split an integer kernel for nothing."""
    sites = [site for site in module.modules() if isinstance(site, Site)]
    for node in list(module.graph.nodes):
        site = submodule_of(module, node)
        readers = [layer for user in node.users if (layer := layer_of(module, user))]
        if not isinstance(site, Site) or len(readers) != len(node.users):
            continue
        (source,) = node.all_input_nodes
        has_own_quantizer = sum(other.quantizer is site.quantizer for other in sites) == 1
        if _takes_tokens(readers, source) or (has_own_quantizer and _convolutions_gain(site, readers, source)):
            name = attach(module, f"gain {readers[0].name}", Gain(readers[0]))
            with module.graph.inserting_before(node):
                scaled = module.graph.call_module(name, (source,))
            node.replace_input_with(source, scaled)
    module.recompile()


def quantizers_behind_gains(module: fx.GraphModule) -> set[Quantizer]:
    gains = [node for node in module.graph.nodes if isinstance(submodule_of(module, node), Gain)]
    sites = (submodule_of(module, user) for gain in gains for user in gain.users)
    return {site.quantizer for site in sites if isinstance(site, Site)}


def _takes_tokens(readers: list[Layer], source: fx.Node) -> bool:
    return not any(reader.is_conv for reader in readers) and source.meta["val"].ndim > 2


def _convolutions_gain(site: Site, readers: list[Layer], source: fx.Node) -> bool:
    """Tells whether a gain pays: where the tensor is in float anyway, or for depthwise layers after a ReLU6."""
    if not all(reader.is_conv for reader in readers) or site.quantizer.name == "input":
        return False
    comes_in_float = site.serves == {reader.name for reader in readers}
    is_capped = op_of(source) in (aten.relu6, aten.hardtanh)
    return comes_in_float or (is_capped and all(reader.is_depthwise for reader in readers))
