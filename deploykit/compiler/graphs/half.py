"""Rewrites a float32 graph in float16. TensorRT takes its precision from the graph's types, not from a flag.

An operator that reads or writes a value too large for float16 stays in float32.
"""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import LiftConstantsToInitializersPass, NameFixPass, RemoveUnusedNodesPass

from deploykit.common.core.inputs import INPUT_NAME
from deploykit.common.host.libraries import import_onnxruntime
from deploykit.errors import ModelError, first_line

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_HALF_RANGE = np.finfo(np.float16)
_FLOAT32_INPUTS = {"Resize": (2,)}  # ONNX allows no float16 here
_FLOAT32_OPERATORS = ("Range",)
_LIMIT = float(_HALF_RANGE.max) / 8  # with room for inputs that excite the network more than the samples do
_SQUARING = ("ReduceL2", "LpNormalization")  # what overflows in these lies inside them


def convert_to_half(model: ir.Model, large: Collection[str] = (), marker_domain: str | None = None) -> None:
    """Rewrites a graph in float16, in place. Its input, its outputs and the `large` activations keep their types.

    Nodes of the `marker_domain` will become Q/DQ, so no cast may come between one and its readers.
    """
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    graph = model.graph
    wide = _float32_nodes(graph, large, marker_domain)
    floats = {value for node in graph for value in (*node.inputs, *node.outputs) if value and value.dtype == _FLOAT}
    converted: dict[ir.Value, ir.Value] = {}

    for node in list(graph):
        own_type = _FLOAT if node in wide else _HALF
        for position, value in enumerate(node.inputs):
            wanted = _FLOAT if position in _FLOAT32_INPUTS.get(node.op_type, ()) else own_type
            if value in floats and value.dtype != wanted:
                if value not in converted:
                    converted[value] = _as_other_type(graph, value, wanted, before=node)
                node.replace_input_with(position, converted[value])
        if own_type == _HALF:
            _narrow(node)

    for position, result in enumerate(list(graph.outputs)):
        if result.dtype == _HALF:
            widen = _cast(result, _FLOAT)
            graph.append(widen)
            output_name = result.name
            result.name = f"{output_name}_half"
            widen.outputs[0].name = output_name
            graph.outputs[position] = widen.outputs[0]
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def _float32_nodes(graph: ir.Graph, large: Collection[str], marker_domain: str | None) -> set[ir.Node]:
    """Finds the nodes that stay in float32: those that need it, and those that a marker ties to them."""

    def is_large(value: ir.Value | None) -> bool:
        if value is None or value.dtype != _FLOAT:
            return False
        if value.const_value is None:
            return value.name in large
        magnitudes = np.abs(value.const_value.numpy())
        return bool((np.isfinite(magnitudes) & (magnitudes > _HALF_RANGE.max)).any())

    def is_marked(node: ir.Node) -> bool:
        """Tells whether a node is a marker, or the transpose through which a linear layer reads one."""
        is_transposed_marker = node.op_type == "Transpose" and any(map(is_marked, node.predecessors()))
        return node.domain == marker_domain or is_transposed_marker

    def needs_float32(node: ir.Node) -> bool:
        return node.op_type in _FLOAT32_OPERATORS or any(map(is_large, (*node.inputs, *node.outputs)))

    pending = [node for node in graph if needs_float32(node)]
    wide: set[ir.Node] = set()
    while pending:
        node = pending.pop()
        if node not in wide:
            wide.add(node)
            pending += filter(is_marked, node.predecessors())
            if is_marked(node):
                pending += node.successors()
    return wide


def _narrow(node: ir.Node) -> None:
    """Changes a node's float32 attributes and outputs to float16."""
    for name, attribute in list(node.attributes.items()):
        if node.op_type == "Cast" and name == "to" and attribute.value == _FLOAT:
            node.attributes[name] = ir.AttrInt64(name, _HALF)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _FLOAT:
            node.attributes[name] = ir.AttrTensor(name, _halved(attribute.value, attribute.value.name))
    for output in node.outputs:
        if output.dtype == _FLOAT:
            output.type = ir.TensorType(_HALF)


def _as_other_type(graph: ir.Graph, value: ir.Value, wanted: ir.DataType, before: ir.Node) -> ir.Value:
    """Returns a cast of an activation, or a float16 copy of a constant."""
    if value.const_value is None:
        cast = _cast(value, wanted)
        graph.insert_before(before, cast)
        return cast.outputs[0]
    name = f"{value.name}_half"
    halved = ir.val(name, const_value=_halved(value.const_value, name))
    graph.register_initializer(halved)
    return halved


def _cast(value: ir.Value, to: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(to)})
    node.outputs[0].type = ir.TensorType(to)
    node.outputs[0].shape = value.shape
    return node


def _halved(tensor: ir.TensorProtocol, name: str | None) -> ir.TensorProtocol:
    values = tensor.numpy()
    if values.size == 1 and 0 < np.abs(values).max() < _HALF_RANGE.smallest_subnormal:  # an epsilon must not vanish
        values = np.sign(values) * _HALF_RANGE.smallest_subnormal
    return ir.tensor(np.asarray(values.clip(_HALF_RANGE.min, _HALF_RANGE.max), np.float16), name=name)


def large_activations(model: ir.Model, samples: Iterable[NDArray[Any]]) -> set[str]:
    """Returns the names of the activations that come near float16's largest number on any of these batches.

    Running the float16 graph on a CPU would not show them: ONNX Runtime computes most of such a graph in float32 there.
    """
    values = [value for node in model.graph for value in node.outputs if value.dtype == _FLOAT]
    peaks = np.zeros(len(values))
    try:
        session = _peak_session(model, [str(value.name) for value in values])
        for batch in samples:
            peaks = np.fmax(peaks, np.array(session.run(None, {INPUT_NAME: batch}), np.float64))
    except Exception as error:
        raise ModelError(f"ONNX Runtime cannot run the graph to measure its ranges: {first_line(error)}.") from error

    large = set()
    for value, peak in zip(values, peaks, strict=True):
        is_squared = any(reader.op_type in _SQUARING for reader in value.consumers())
        largest = peak**2 if is_squared else peak
        if largest > _LIMIT:
            large.add(str(value.name))
    return large


def _peak_session(model: ir.Model, names: list[str]) -> Any:
    """Returns a session whose outputs are the largest magnitude of each of these tensors."""
    proto = ir.to_proto(model)
    wanted = set(names)
    nodes = []
    for node in proto.graph.node:  # each tensor is measured as soon as it exists, so that its memory can be reused
        nodes.append(node)
        for name in sorted(wanted.intersection(node.output)):
            nodes.append(onnx.helper.make_node("Abs", [name], [f"{name}/magnitude"]))
            nodes.append(onnx.helper.make_node("ReduceMax", [f"{name}/magnitude"], [f"{name}/peak"], keepdims=0))
    del proto.graph.node[:], proto.graph.output[:]
    proto.graph.node.extend(nodes)
    for name in names:
        proto.graph.output.append(onnx.helper.make_tensor_value_info(f"{name}/peak", onnx.TensorProto.FLOAT, []))
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # which is the order of the list
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
