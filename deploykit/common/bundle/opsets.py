"""Converts an ONNX graph to an older opset, with ONNX's version converter and the adapters that it lacks."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from deploykit.errors import UsageError, first_line
from deploykit.spelling import flag

# The converter lacks an adapter for each of these, or has a wrong one, so they pass it as nodes of another domain.
# The checker then refuses any that the older opset cannot take as it is.
_PASSED_OVER = re.compile("BatchNormalization|Constant|GridSample|Identity|Pow|Resize|Shape|(Log)?Softmax|Split")
_OTHER_DOMAIN = "deploykit"
_IDLE_ATTRIBUTES = {"allowzero": 1, "antialias": 0, "keep_aspect_ratio_policy": "stretch", "training_mode": 0}
"""Values that the older operators imply. `allowzero` only matters to an empty tensor."""
_REFUSALS = (
    RuntimeError,
    onnx.version_converter.ConvertError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


def convert_file(path: Path, opset: int) -> None:
    """Rewrites a graph in at most this opset and its IR version. Raises UsageError if an operator prevents it."""
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(path.read_bytes()))
    own = next(each.version for each in model.opset_import if not each.domain)
    try:
        path.write_bytes(_converted(model, min(opset, own)).SerializeToString())
    except _REFUSALS as error:
        named = {node.op_type for node in model.graph.node} & set(re.findall(r"\w+", str(error)))
        for lowest in range(opset + 1, own + 1):
            with suppress(*_REFUSALS):
                _converted(model, lowest)
                break
        cause = f"Opset {opset} cannot express the {' or '.join(sorted(named)) or first_line(error)} of {path.name}"
        raise UsageError(f"{cause}; give {flag('opset', lowest)}.") from error


def _converted(original: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    model = ir.from_proto(original)
    for node in list(model.graph):
        _Adapter(node, opset).replace(model.graph)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    model.opset_imports[_OTHER_DOMAIN] = 1
    for node in model.graph:
        node.domain = _OTHER_DOMAIN if _PASSED_OVER.fullmatch(node.op_type) else ""
        for name, value in _IDLE_ATTRIBUTES.items():
            if name in node.attributes and node.attributes[name].value == value:
                del node.attributes[name]

    converted = onnx.version_converter.convert_version(ir.to_proto(model), opset)
    for stored in converted.graph.node:
        stored.domain = ""
    del converted.opset_import[:]
    converted.opset_import.add(version=opset)
    converted.ir_version = onnx.helper.find_min_ir_version_for(converted.opset_import)
    onnx.checker.check_model(converted, full_check=True)
    return converted


class _Adapter:
    """Replaces a node by what an older opset has for it. Spelled-out operators take the form that runtimes fuse."""

    def __init__(self, node: Any, opset: int) -> None:
        self.node, self.opset, self.tape = node, opset, ir.tape.Tape()

    def replace(self, graph: ir.Graph) -> None:
        node = self.node
        if node.inputs and self.adapt(*node.inputs):
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], self.tape.nodes, node.outputs, self.tape.nodes[-1].outputs
            )

    def adapt(self, x: Any, *others: Any) -> ir.Value | None:
        """Adds the nodes that stand for the node, or returns None if it can stay."""
        op, opset, given = self.op, self.opset, {name: each.value for name, each in self.node.attributes.items()}
        match self.node.op_type:
            case "Gelu" if opset < 20 and given.get("approximate") == "tanh":
                cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
                half = op("Mul", x, 0.5)
                return op("Mul", half, op("Add", op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi))), 1.0))
            case "Gelu" if opset < 20:
                return op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, math.sqrt(2))), 1.0)), 0.5)
            case "GridSample" if opset < 20 and given.get("mode", "nearest") != "nearest":
                given["mode"] = f"bi{given['mode']}"
                return op("GridSample", x, *others, **given)
            case "Mish" if opset < 18:
                return op("Mul", x, op("Tanh", op("Softplus", x)))
            case "Split" if opset < 18 and isinstance(x.shape[given.get("axis", 0)], int):
                sizes = [each.shape[given.get("axis", 0)] for each in self.node.outputs]
                if opset < 13:
                    return op("Split", x, outputs=len(sizes), axis=given.get("axis", 0), split=sizes)
                return op("Split", x, sizes, outputs=len(sizes), axis=given.get("axis", 0))
            case "LayerNormalization" if opset < 17:
                return self.layer_norm(x, *others, axis=given.get("axis", -1), epsilon=given.get("epsilon", 1e-5))
            case "Shape" if opset < 15 and given:
                return op("Slice", op("Shape", x), [given.get("start", 0)], [given.get("end", 2**31)])
            case "HardSwish" if opset < 14:
                return op("Mul", x, op("HardSigmoid", x, alpha=1 / 6))
            case "Resize" if opset < 13:  # the region and the scales were not optional yet
                empty = op("Constant", value=ir.tensor(np.empty(0, np.float32)))
                return op("Resize", x, *(each or empty for each in others), **given)
            case "Softmax" | "LogSoftmax" if opset < 13:  # it took all axes from `axis` on together
                order, axis = list(range(len(x.shape))), given.get("axis", -1)
                if order[axis] == order[-1]:
                    return op(self.node.op_type, x, axis=-1)
                order[axis], order[-1] = order[-1], order[axis]
                return op("Transpose", op(self.node.op_type, op("Transpose", x, perm=order), axis=-1), perm=order)
        return None

    def layer_norm(self, x: Any, scale: Any, bias: Any = None, *, axis: int, epsilon: float) -> ir.Value:
        """Normalises in float32, as the operator does, since a square may overflow float16."""
        op, axes = self.op, list(range(axis if axis < 0 else axis - len(x.shape), 0))
        is_wide = x.dtype == ir.DataType.FLOAT
        wide = x if is_wide else op("Cast", x, to=ir.DataType.FLOAT)
        centred = op("Sub", wide, op("ReduceMean", wide, axes))
        variance = op("ReduceMean", op("Pow", centred, np.float32(2)), axes)
        normalised = op("Div", centred, op("Sqrt", op("Add", variance, np.float32(epsilon))))
        scaled = op("Mul", normalised if is_wide else op("Cast", normalised, to=x.dtype), scale)
        return op("Add", scaled, bias) if bias else scaled

    def op(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> ir.Value:
        """Adds a node. Numbers become constants, and a Python float takes the type of the tensor that it meets."""
        values = []
        for each in inputs:
            if not isinstance(each, ir.Value):
                dtype = self.node.inputs[0].dtype.numpy() if isinstance(each, float) else None
                each = self.op("Constant", value=ir.tensor(np.asarray(each, dtype)))
            values.append(each)
        return self.tape.op_multi_out(op_type, values, attributes, num_outputs=outputs)[0]
