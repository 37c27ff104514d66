"""Turns the template's markers into the Q/DQ nodes of one target."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass
from onnxscript.version_converter import convert_version

from deploykit.common.core.precision import Target
from deploykit.compiler.graphs.half import convert_to_half
from deploykit.compiler.quant.layer import Layer
from deploykit.compiler.quant.pact import Quantizer, Site
from deploykit.compiler.quant.simulation import Simulation
from deploykit.compiler.quant.template import DOMAIN

_HALF = ir.DataType.FLOAT16
_GPU_OPSET = 23  # the first with float32 scales on float16 tensors; TensorRT converts float16 scales, and warns


def lower(
    template: ir.Model,
    simulation: Simulation,
    target: Target,
    large: Collection[str] = (),
    also_float: Collection[str] = (),
) -> ir.Model:
    """Builds one target's quantized graph from a copy of the simulation's template.

    The CPU gets uint8 activations, int32 biases and float32 in between. The GPU gets symmetric int8, with float16
    for biases and in between, except around the `large` activations.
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
    """Replaces the markers of a graph one by one. New nodes go in front of the current `marker`."""

    def __init__(self, graph: ir.Graph, simulation: Simulation, target: Target, also_float: Collection[str]) -> None:
        self.graph = graph
        self.body = simulation.body
        self.target = target
        self.in_float = simulation.float_layers(target, also_float)
        self.quantized: dict[tuple[ir.Value, Quantizer], ir.Value] = {}
        self.biases: dict[Layer, tuple[NDArray[Any], NDArray[Any]]] = {}

    def run(self) -> None:
        markers = [node for node in self.graph if node.domain == DOMAIN]
        # A float weight looks at its layer's input, and a bias needs its weight's scale.
        for marker in sorted(markers, key=lambda marker: ("Site", "Weight", "Bias").index(marker.op_type)):
            self.marker = marker
            self.float: type[np.floating[Any]] = np.float16 if marker.outputs[0].dtype == _HALF else np.float32
            marker.outputs[0].replace_all_uses_with(self.replacement())
            self.graph.remove(marker, safe=True)

    def replacement(self) -> ir.Value:
        """Builds the value that the current marker stands for."""
        module = self.body.get_submodule(self.marker.attributes["key"].as_string())
        if isinstance(module, Site):
            return self.activation(module)
        assert isinstance(module, Layer)
        if module.name in self.in_float:
            return self.unquantized(module)
        if self.marker.op_type == "Weight":
            return self.weight(module)
        return self.bias(module)

    def unquantized(self, layer: Layer) -> ir.Value:
        if self.target == "cpu" and self.marker.op_type == "Weight":
            self.hide_quantized_input(layer)
        weight, bias = layer.floats()
        tensor = bias if self.marker.op_type == "Bias" else weight
        name = f"{layer.name}/{self.marker.op_type.lower()}"
        return self.constant(name, tensor.contiguous().numpy().astype(self.float))

    def hide_quantized_input(self, layer: Layer) -> None:
        """Puts a sum of one term between a DequantizeLinear and a float layer, or ONNX Runtime would quantize it."""
        (reader,) = self.marker.outputs[0].consumers()
        x = reader.inputs[0]
        producer = x.producer() if x else None
        if x and producer and producer.op_type == "DequantizeLinear":
            same = ir.node("Sum", [x], name=f"{layer.name}/in_float")
            self.graph.insert_before(reader, same)
            reader.replace_input_with(0, same.outputs[0])

    def activation(self, site: Site) -> ir.Value:
        x = self.marker.inputs[0]
        quantizer = site.quantizer
        assert x is not None
        if not site.applies(self.target, self.in_float):
            return x
        if (x, quantizer) not in self.quantized:  # a second Q on one tensor would keep its producer from fusing
            self.quantized[x, quantizer] = self.quantize_and_dequantize(x, quantizer)
        return self.quantized[x, quantizer]

    def quantize_and_dequantize(self, x: ir.Value, quantizer: Quantizer) -> ir.Value:
        name = self.marker.attributes["key"].as_string()
        grid = quantizer.grid(self.target)
        zero = np.uint8(-grid.lowest) if self.target == "cpu" else np.int8(0)
        scale = self.constant(f"{name}/scale", np.float32(grid.scale))
        zero_point = self.constant(f"{name}/zero_point", zero)
        if quantizer.bits < 8:  # the integer type alone would saturate later
            lowest = self.constant(f"{name}/lowest", self.float(grid.lowest * grid.scale))
            highest = self.constant(f"{name}/highest", self.float(grid.highest * grid.scale))
            x = self.node(f"{quantizer.name}/clip", "Clip", x, lowest, highest)
        codes = self.node(f"{quantizer.name}/quantize", "QuantizeLinear", x, scale, zero_point)
        return self.node(f"{quantizer.name}/dequantize", "DequantizeLinear", codes, scale, zero_point)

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
        value = ir.val(name, const_value=ir.tensor(np.asarray(array), name=name))
        self.graph.register_initializer(value)
        return value

    def node(self, name: str, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        float_type = ir.DataType.from_numpy(np.dtype(self.float))
        if self.target == "gpu" and op_type == "DequantizeLinear":
            attributes["output_dtype"] = int(float_type)
        node = ir.node(op_type, inputs, attributes, name=name)
        node.outputs[0].name = f"{name}/output"
        if op_type == "DequantizeLinear":  # so that the rules for TensorRT can see mixed types
            node.outputs[0].dtype = float_type
        self.graph.insert_before(self.marker, node)
        return node.outputs[0]
