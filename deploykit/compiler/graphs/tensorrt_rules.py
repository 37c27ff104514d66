"""Refuses a graph that TensorRT would refuse, or would accept and run as something else."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from deploykit.errors import GateError, join_first

_FLOATS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT}
_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_MAY_MIX_FLOATS = ("Resize", "Pow", _QUANTIZE)


def check_for_tensorrt(model: ir.Model) -> None:
    """Raises GateError if the graph breaks one of TensorRT's rules."""
    if found := list(problems(model)):
        raise GateError(f"The GPU graph is not fit for TensorRT: {join_first(found, limit=2)}.")


def problems(model: ir.Model) -> Iterator[str]:
    """Yields a clause for each rule that the graph breaks."""
    for value in model.graph.inputs:
        if value.shape is None or any(not isinstance(size, int) for size in value.shape[1:]):
            yield f"the input {value.name} has a dynamic axis that the batch profile does not cover"
        is_cast_first = all(node.op_type in ("Cast", "Shape") for node in value.consumers())
        if value.dtype == ir.DataType.UINT8 and not is_cast_first:
            yield f"the uint8 input {value.name} is used before it is cast"
    for node in model.graph:
        rules = _quantizer_problems if node.op_type in (_QUANTIZE, _DEQUANTIZE) else _operator_problems
        yield from (f"the node {node.name!r} {problem}" for problem in rules(node))


def _constant(node: ir.Node, position: int) -> Any:
    """Returns a node's input as an array, or None if that input is absent or not constant."""
    value = node.inputs[position] if position < len(node.inputs) else None
    if value is None:
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _producer(node: ir.Node, position: int, op_type: str) -> ir.Node | None:
    """Returns the node that makes one of a node's inputs, if it is of this type."""
    value = node.inputs[position]
    producer = None if value is None else value.producer()
    if producer is None or producer.op_type != op_type:
        return None
    return producer


def _operator_problems(node: ir.Node) -> Iterator[str]:
    types = {value.dtype for value in node.inputs if value is not None}
    if node.domain not in ("", "ai.onnx"):
        yield f"is of the domain {node.domain}, which would need a plugin"
    if ir.DataType.DOUBLE in types:
        yield "computes in float64, which would be narrowed"
    if len(types & _FLOATS) > 1 and node.op_type not in _MAY_MIX_FLOATS:
        yield "mixes float types, which a strongly typed network refuses"
    has_weights = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    if has_weights and _producer(node, 1, _DEQUANTIZE) is not None and _producer(node, 0, _DEQUANTIZE) is None:
        yield "has int8 weights but a float input, so it would run in float"


def _quantizer_problems(node: ir.Node) -> Iterator[str]:
    data, scale, zero_point = (_constant(node, position) for position in range(3))
    if data is not None and node.op_type == _DEQUANTIZE and data.dtype != np.int8:
        yield f"dequantizes {data.dtype}; weights must be int8 and biases float"
        return
    if zero_point is None or zero_point.dtype != np.int8:
        yield "is not int8; uint8, which is also the default, would be run as int8"
    elif zero_point.any():
        yield "has a zero point other than 0"
    if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
        yield "needs a constant, finite scale above 0"
    elif scale.dtype != np.float32:
        yield f"has a {scale.dtype} scale, which would be converted"
    elif data is None:
        yield from _activation_scale_problems(node, scale)
    elif scale.size > 1:
        yield from _weight_scale_problems(node, data, scale)


def _activation_scale_problems(node: ir.Node, scale: NDArray[Any]) -> Iterator[str]:
    if scale.size > 1:
        yield "scales an activation by channel, which has no int8 kernel"
        return
    quantize = _producer(node, 0, _QUANTIZE)
    if quantize is not None and not np.array_equal(_constant(quantize, 1), scale):
        yield "has another scale than the quantizer before it"


def _weight_scale_problems(node: ir.Node, weight: NDArray[Any], scale: NDArray[Any]) -> Iterator[str]:
    axis = node.attributes.get_int("axis", 1) % weight.ndim
    for reader in node.outputs[0].consumers():
        output_axis = _output_axis(reader, weight.ndim)
        if axis != output_axis or scale.shape != (weight.shape[axis],):
            yield f"has {scale.size} scales along axis {axis}; its output channels are on axis {output_axis}"


def _output_axis(reader: ir.Node, rank: int) -> int:
    """Returns the axis of a weight that its reader takes for the output channels."""
    if reader.op_type == "Gemm":
        return 0 if reader.attributes.get_int("transB", 0) else 1
    return {"ConvTranspose": 1, "MatMul": rank - 1}.get(reader.op_type, 0)
