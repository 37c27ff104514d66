"""Exports a simulation once, with a marker wherever a target may want Q/DQ. Lowering fills the markers in.

The exporter is slow, and neither fake-quantize operators nor custom autograd functions survive it with a dynamic
batch. A marker is an operator of our own domain, which its optimizer cannot fold or move.
"""

import onnx_ir as ir
import torch
from torch import Tensor, nn

from deploykit.common.core.inputs import InputSpec
from deploykit.compiler.graphs.capture import capture, to_onnx
from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.pact import Site
from deploykit.compiler.quant.simulation import Simulation

DOMAIN = "deploykit"


def _mark(x: Tensor, kind: str, key: str) -> Tensor:
    return torch.onnx.ops.symbolic(f"{DOMAIN}::{kind}", (x,), {"key": key}, dtype=x.dtype, shape=x.shape, version=1)


class _MarkedSite(nn.Module):
    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key

    def forward(self, x: Tensor) -> Tensor:
        return _mark(x, "Site", self.key)


class _MarkedLayer(nn.Module):
    """Its tensors only give shapes: the markers stand for whatever the layer holds when it is lowered."""

    def __init__(self, key: str, layer: Layer) -> None:
        super().__init__()
        self.key = key
        self.op = layer.op
        self.options = layer.options
        self.weight = nn.Parameter(torch.zeros(layer.weight.shape))
        self.bias = nn.Parameter(torch.zeros(layer.bias.shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x, _mark(self.weight, "Weight", self.key), _mark(self.bias, "Bias", self.key), **self.options)


def export_template(simulation: Simulation, spec: InputSpec) -> ir.Model:
    """Exports a simulation, which must be on the CPU, as ONNX with markers.

    Each marker's `key` is the name of its module in `simulation.body`.
    """
    body = simulation.copy_of_body()
    for key, module in list(body.named_children()):
        if isinstance(module, Layer):
            body.add_module(key, _MarkedLayer(key, module))
        elif isinstance(module, Site):
            body.add_module(key, _MarkedSite(key))
    return to_onnx(capture(body.eval(), spec, functional=True), simulation.objective.output_names)
