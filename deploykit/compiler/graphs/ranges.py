"""Measures which activations of a float32 graph are too large for float16.

Running the float16 graph on a CPU would not show it: ONNX Runtime computes most of such a graph in float32 there.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from deploykit.common.core.inputs import INPUT_NAME
from deploykit.common.host.libraries import import_onnxruntime
from deploykit.errors import ModelError, first_line

_LIMIT = float(np.finfo(np.float16).max) / 8  # with room for inputs that excite the network more than the samples do
_SQUARING = ("ReduceL2", "LpNormalization")  # what overflows in these lies inside them


def large_activations(model: ir.Model, samples: Iterable[NDArray[Any]]) -> set[str]:
    """Returns the names of the activations that come near float16's largest number on any of these batches."""
    values = [value for node in model.graph for value in node.outputs if value.dtype == ir.DataType.FLOAT]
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
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    del proto.graph.output[:]
    for name in names:
        proto.graph.output.append(onnx.helper.make_tensor_value_info(f"{name}/peak", onnx.TensorProto.FLOAT, []))
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # which is the order of the list
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
