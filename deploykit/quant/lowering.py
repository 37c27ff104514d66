"""Turns the template's markers into the Q/DQ nodes of one target."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass
from onnxscript.version_converter import convert_version

from deploykit.core.precision import Target
from deploykit.graphs.half import convert_to_half
from deploykit.quant.layer import Layer
from deploykit.quant.pact import Quantizer, Site
from deploykit.quant.simulation import Simulation
from deploykit.quant.template import DOMAIN

_HALF = ir.DataType.FLOAT16
_GPU_OPSET = 23  # the first with float32 scales on float16 tensors; TensorRT converts float16 scales, and warns


def lower(
    template: ir.Model,
    simulation: Simulation,
    target: Target,
    large: Collection[str] = (),
    also_float: Collection[str] = (),
) -> ir.Model:
    """CPU: uint8 activations, int32 biases, float32 between. GPU: symmetric int8, float16 biases and between.

    On the GPU, what reads or writes one of the `large` activations stays in float32. The layers
    `also_float` are left unquantized, beside the simulation's own.
    """
    model = template.clone()
    if target == "gpu":
        convert_version(model, _GPU_OPSET)
        convert_to_half(model, large, DOMAIN)
    _Lowering(model.graph, simulation, target, also_float).run()
    for cleanup in (RemoveUnusedNodesPass(), RemoveUnusedOpsetsPass(), NameFixPass()):
        cleanup(model)
    return model


class _Lowering:
    def __init__(self, graph: ir.Graph, simulation: Simulation, target: Target, also_float: Collection[str]) -> None:
        self.graph, self.body, self.target = graph, simulation.body, target
        self.in_float = simulation.in_float.union(also_float)
        self.quantized: dict[tuple[ir.Value, Quantizer], ir.Value] = {}
        self.biases: dict[Layer, tuple[NDArray[Any], NDArray[Any]]] = {}

    def run(self) -> None:
        markers = [node for node in self.graph if node.domain == DOMAIN]
        for marker in sorted(markers, key=lambda node: node.op_type == "Bias"):  # a bias needs its weight's scale
            self.marker = marker
            self.float: type[np.floating[Any]] = np.float16 if marker.outputs[0].dtype == _HALF else np.float32
            module = self.body.get_submodule(marker.attributes["key"].as_string())
            if isinstance(module, Site):
                value = self.activation(module)
            else:
                assert isinstance(module, Layer)
                if module.name in self.in_float:
                    tensor = module.floats()[marker.op_type == "Bias"].contiguous().numpy()
                    value = self.constant(f"{module.name}/{marker.op_type.lower()}", tensor.astype(self.float))
                else:
                    value = self.weight(module) if marker.op_type == "Weight" else self.bias(module)
            marker.outputs[0].replace_all_uses_with(value)
            self.graph.remove(marker, safe=True)

    def activation(self, site: Site) -> ir.Value:
        x, quantizer = self.marker.inputs[0], site.quantizer
        assert x is not None
        if self.target not in site.targets or site.serves <= self.in_float:
            return x
        if (x, quantizer) not in self.quantized:  # a second Q on one tensor would keep its producer from fusing
            name, grid = self.marker.attributes["key"].as_string(), quantizer.grid(self.target)
            zero = np.uint8(-grid.lowest) if self.target == "cpu" else np.int8(0)
            scale = self.constant(f"{name}/scale", np.float32(grid.scale))
            zero_point = self.constant(f"{name}/zero_point", zero)
            clipped = x
            if quantizer.bits < 8:  # the integer type alone would saturate later
                ends = {"lowest": grid.lowest, "highest": grid.highest}
                bounds = [self.constant(f"{name}/{end}", self.float(code * grid.scale)) for end, code in ends.items()]
                clipped = self.node(f"{quantizer.name}/clip", "Clip", x, *bounds)
            codes = self.node(f"{quantizer.name}/quantize", "QuantizeLinear", clipped, scale, zero_point)
            result = self.node(f"{quantizer.name}/dequantize", "DequantizeLinear", codes, scale, zero_point)
            self.quantized[x, quantizer] = result
        return self.quantized[x, quantizer]

    def weight(self, layer: Layer) -> ir.Value:
        codes, scale, bias, bias_scale = (tensor.cpu().numpy() for tensor in layer.integers(self.target))
        codes = np.ascontiguousarray(codes, np.int8)
        self.biases[layer] = bias, bias_scale

        # A linear layer on tokens is exported as a transpose and a MatMul. Engines want DQ right before the MatMul.
        (reader,) = self.marker.outputs[0].consumers()
        if reader.op_type != "Transpose":
            reader.name = layer.name
            return self.dequantized(f"{layer.name}/weight", codes, scale, axis=0)
        value = self.dequantized(f"{layer.name}/weight", np.ascontiguousarray(codes.T), scale, axis=1)
        reader.outputs[0].consumers()[0].name = layer.name
        reader.outputs[0].replace_all_uses_with(value)
        return value

    def bias(self, layer: Layer) -> ir.Value:
        bias, scale = self.biases[layer]
        if self.target == "gpu" or self.marker.outputs[0].consumers()[0].op_type == "Add":
            return self.constant(f"{layer.name}/bias", bias.astype(self.float))
        return self.dequantized(f"{layer.name}/bias", np.rint(bias / scale).astype(np.int32), scale, axis=0)

    def dequantized(self, name: str, codes: NDArray[Any], scale: NDArray[Any], axis: int) -> ir.Value:
        inputs = {"codes": codes, "scale": scale, "zero_point": np.zeros(len(scale), codes.dtype)}
        values = [self.constant(f"{name}/{role}", array) for role, array in inputs.items()]
        return self.node(f"{name}/dequantize", "DequantizeLinear", *values, axis=axis)

    def constant(self, name: str, array: Any) -> ir.Value:
        tensor = ir.tensor(np.asarray(array), name=name)
        value = ir.Value(
            name=name, const_value=tensor, shape=ir.Shape(np.shape(array)), type=ir.TensorType(tensor.dtype)
        )
        self.graph.register_initializer(value)
        return value

    def node(self, name: str, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        if self.target == "gpu" and op_type == "DequantizeLinear":
            attributes["output_dtype"] = int(ir.DataType.from_numpy(np.dtype(self.float)))
        node = ir.node(op_type, inputs, attributes, name=name)
        node.outputs[0].name = f"{name}/output"
        if op_type == "DequantizeLinear":  # so that the rules for TensorRT can see mixed types
            node.outputs[0].dtype = ir.DataType.from_numpy(np.dtype(self.float))
        self.graph.insert_before(self.marker, node)
        return node.outputs[0]
