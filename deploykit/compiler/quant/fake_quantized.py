"""The quantized network in PyTorch's own operators, so that it can be saved and run without deploykit."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from deploykit.common.core.precision import Target
from deploykit.compiler.quant.layer import Layer, Norm
from deploykit.compiler.quant.pact import Site
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.smoothing import Gain

aten = torch.ops.aten
_INT8 = (-128, 127)


def fake_quantized(simulation: Simulation, target: Target, also_float: Collection[str] = ()) -> fx.GraphModule:
    """Computes what the simulation does for a target, with its weights stored as int8.

    The simulation must be on the CPU. The layers `also_float` are left unquantized, beside its own.
    """
    module = fx.GraphModule(simulation.body, copy.deepcopy(simulation.body.graph))
    inlining = _Inlining(module, target, simulation.float_layers(target, also_float))
    for node in module.graph.find_nodes(op="call_module"):
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(inlining.operators(str(node.target), node.all_input_nodes[0]))
        module.graph.erase_node(node)
    return fx.GraphModule(module, module.graph)  # which keeps only the attributes that are still used


@dataclass(frozen=True)
class _Inlining:
    """Adds to a graph the operators that a call of one of our modules stands for."""

    module: fx.GraphModule
    target: Target
    in_float: frozenset[str]

    def operators(self, key: str, x: fx.Node) -> fx.Node:
        called = self.module.get_submodule(key)
        if isinstance(called, Site):
            return self._activation(called, x)
        if isinstance(called, Layer):
            return self._layer(key, called, x)
        if isinstance(called, Gain):
            return self._call(aten.mul.Tensor, x, self._constant(f"{key}_gain", called.by_channel))
        assert isinstance(called, Norm)
        tensors = [self._constant(f"{key}_{name}", getattr(called, name)) for name in ("weight", "bias", "mean", "var")]
        return self._call(aten.batch_norm.default, x, *tensors, False, 0.0, called.eps, False)

    def _activation(self, site: Site, x: fx.Node) -> fx.Node:
        if not site.applies(self.target, self.in_float):
            return x
        grid = site.quantizer.grid(self.target)
        # PyTorch wants the integers to fit one of its types, so a grid beyond int8 is shifted to uint8.
        zero_point = -grid.lowest if self.target == "cpu" else 0
        ends = (grid.lowest + zero_point, grid.highest + zero_point)
        return self._call(aten.fake_quantize_per_tensor_affine.default, x, grid.scale, zero_point, *ends)

    def _layer(self, key: str, layer: Layer, x: fx.Node) -> fx.Node:
        if layer.name in self.in_float:
            float_weight, bias = layer.floats()
            weight = self._constant(f"{key}_weight", float_weight)
        else:
            codes, scale, bias, _ = layer.integers(self.target)
            weight = self._quantized_weight(key, layer, codes, scale)
        arguments = (x, weight, self._constant(f"{key}_bias", bias))
        return self.module.graph.call_function(layer.op, arguments, layer.options)

    def _quantized_weight(self, key: str, layer: Layer, codes: Tensor, scale: Tensor) -> fx.Node:
        """Dequantizes a weight. The fake quantizer after that is only for converters, which read the grid from it."""
        scales = self._constant(f"{key}_scale", scale)
        by_channel = self._call(aten.reshape.default, scales, list(layer.per_channel(scale).shape))
        weight = self._call(aten.mul.Tensor, self._constant(f"{key}_codes", codes.to(torch.int8)), by_channel)
        zero_points = self._constant(f"{key}_zero_point", torch.zeros(len(scale), dtype=torch.int32))
        return self._call(aten.fake_quantize_per_channel_affine.default, weight, scales, zero_points, 0, *_INT8)

    def _constant(self, name: str, tensor: Tensor) -> fx.Node:
        self.module.register_buffer(name, tensor.detach().clone())
        return self.module.graph.get_attr(name)

    def _call(self, operator: Any, *arguments: Any) -> fx.Node:
        return self.module.graph.call_function(operator, arguments)
