"""The quantized network as a graph of operators: PyTorch's own, which need no deploykit, or Torch-TensorRT's."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from deploykit.common.core.precision import Target
from deploykit.compiler.quant.folding import fold
from deploykit.compiler.quant.layer import Layer, Norm
from deploykit.compiler.quant.pact import Site
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.smoothing import Gain
from deploykit.runtime.engines.torch_quantizer import QUANTIZE_DEQUANTIZE

aten = torch.ops.aten
_INT8 = (-128, 127)


def fake_quantized(simulation: Simulation, target: Target, also_float: Collection[str] = ()) -> fx.GraphModule:
    """Computes what the simulation does for a target, with its weights stored as int8.

    The simulation must be on the CPU. The layers `also_float` are left unquantized, beside its own.
    """
    return _Inlining(simulation.copy_of_body(), target, simulation.float_layers(target, also_float)).run()


def for_torch_tensorrt(simulation: Simulation, also_float: Collection[str] = ()) -> fx.GraphModule:
    """Computes what the simulation does for a GPU, with an operator that becomes TensorRT's Q and DQ."""
    return _InliningForTensorRt(simulation.copy_of_body(), "gpu", simulation.float_layers("gpu", also_float)).run()


def with_folded_norms(program: ExportedProgram) -> fx.GraphModule:
    """Computes what a program does, with each batch norm folded into the layer before it."""
    module = fold(program)
    return _Inlining(module, "gpu", frozenset(each.name for each in module.modules() if isinstance(each, Layer))).run()


@dataclass(frozen=True)
class _Inlining:
    """Adds to a graph the operators that a call of one of our modules stands for."""

    module: fx.GraphModule
    target: Target
    in_float: frozenset[str]

    def run(self) -> fx.GraphModule:
        graph = self.module.graph
        for node in graph.find_nodes(op="call_module"):
            with graph.inserting_before(node):
                node.replace_all_uses_with(self._operators(str(node.target), node.all_input_nodes[0]))
            graph.erase_node(node)
        return fx.GraphModule(self.module, graph)  # which keeps only the attributes that are still used

    def _operators(self, key: str, x: fx.Node) -> fx.Node:
        called = self.module.get_submodule(key)
        if isinstance(called, Site):
            return self._activation(key, called, x) if called.applies(self.target, self.in_float) else x
        if isinstance(called, Layer):
            return self._layer(key, called, x)
        if isinstance(called, Gain):
            return self._call(aten.mul.Tensor, x, self._constant(f"{key}_gain", called.by_channel))
        assert isinstance(called, Norm)
        gain = called.weight * torch.rsqrt(called.var + called.eps)  # the variance itself may not fit float16
        folded = (gain, called.bias - called.mean * gain, torch.zeros_like(gain), torch.full_like(gain, 1 - called.eps))
        tensors = [self._constant(f"{key}_{position}", tensor) for position, tensor in enumerate(folded)]
        return self._call(aten.batch_norm.default, x, *tensors, False, 0.0, called.eps, False)

    def _activation(self, key: str, site: Site, x: fx.Node) -> fx.Node:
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


class _InliningForTensorRt(_Inlining):
    def _activation(self, key: str, site: Site, x: fx.Node) -> fx.Node:
        grid = site.quantizer.grid(self.target)
        if site.quantizer.bits < 8:  # int8 alone would saturate later
            x = self._call(aten.clamp.default, x, grid.lowest * grid.scale, grid.highest * grid.scale)
        return self._call(QUANTIZE_DEQUANTIZE, x, self._constant(f"{key}_scale", torch.tensor([grid.scale])))

    def _quantized_weight(self, key: str, layer: Layer, codes: Tensor, scale: Tensor) -> fx.Node:
        by_channel = layer.per_channel(scale)
        weight = self._constant(f"{key}_weight", codes * by_channel)
        return self._call(QUANTIZE_DEQUANTIZE, weight, self._constant(f"{key}_scale", by_channel))
