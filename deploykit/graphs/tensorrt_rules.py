"""Refuses a graph that TensorRT would refuse, or would accept and run as something else."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.errors import GateError, some

_FLOATS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT}
_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_MAY_MIX_FLOATS = ("Resize", "Pow", _QUANTIZE)


def check_for_tensorrt(model: ir.Model) -> None:
    if found := list(problems(model)):
        raise GateError(f"The GPU graph is not fit for TensorRT: {some(found, limit=2)}.")


def problems(model: ir.Model) -> Iterator[str]:
    for value in model.graph.inputs:
        if value.shape is None or any(not isinstance(size, int) for size in value.shape[1:]):
            yield f"the input {value.name} has a dynamic axis that the batch profile does not cover"
        if value.dtype == ir.DataType.UINT8 and any(
            node.op_type not in ("Cast", "Shape") for node in value.consumers()
        ):
            yield f"the uint8 input {value.name} is used before it is cast"
    for node in model.graph:
        rules = _quantizer_problems if node.op_type in (_QUANTIZE, _DEQUANTIZE) else _operator_problems
        yield from (f"the node {node.name!r} {problem}" for problem in rules(node))


def _constant(node: ir.Node, position: int) -> Any:
    value = node.inputs[position] if position < len(node.inputs) else None
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _producer(node: ir.Node, position: int, op_type: str) -> ir.Node | None:
    value = node.inputs[position]
    producer = None if value is None else value.producer()
    return producer if producer is not None and producer.op_type == op_type else None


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
    elif data is None and scale.size > 1:
        yield "scales an activation by channel, which has no int8 kernel"
    elif data is None and (quantize := _producer(node, 0, _QUANTIZE)) is not None:
        if not np.array_equal(_constant(quantize, 1), scale):
            yield "has another scale than the quantizer before it"
    elif data is not None and scale.size > 1:
        axis = node.attributes.get_int("axis", 1) % data.ndim
        for reader in node.outputs[0].consumers():
            if axis != (right := _output_axis(reader, data.ndim)) or scale.shape != (data.shape[axis],):
                yield f"has {scale.size} scales along axis {axis}; its output channels are on axis {right}"


def _output_axis(reader: ir.Node, rank: int) -> int:
    if reader.op_type == "Gemm":
        return 0 if reader.attributes.get_int("transB", 0) else 1
    return {"ConvTranspose": 1, "MatMul": rank - 1}.get(reader.op_type, 0)
