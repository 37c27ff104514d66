"""An ONNX graph as a torch module that takes any batch.

Only the nodes that depend on the image's values run in torch. ONNX Runtime runs the graph once for each size of image,
which gives the shape of every value, and the result of all arithmetic on shapes.
"""

import re
import zlib
from collections import Counter, namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import Tensor, nn

from deploykit.common.host.libraries import import_onnxruntime
from deploykit.compiler.sources.graph_files.call import Call, Shape
from deploykit.compiler.sources.graph_files.operators import OPERATORS
from deploykit.errors import ModelError, first_line, join_first

Reference = Callable[[NDArray[Any]], Sequence[NDArray[Any]]]
"""Runs the file itself on one image, in the file's own layout and with an axis for the batch."""

_LAYERS = re.compile("Conv|Gemm|MatMul|PRelu|Normalization")  # their constants are weights, which training changes
_FEW_VALUES = 16  # as many as any list of sizes or scales has
_REMEDIES = {
    "NonMax|NMS": "export the model without its non-maximum suppression, which deploykit runs itself",
    r"\bIf\b": "if its branch follows from a free height and width, give the size of the input",
    "": "give the PyTorch model instead",
}


@dataclass(frozen=True)
class _Layout:
    """What follows from the size of the image."""

    shapes: dict[str, Shape]
    constants: dict[str, NDArray[Any]]


class Node(nn.Module):
    """One node of the graph, which holds its own weights."""

    def __init__(self, node: onnx.NodeProto, initializers: Mapping[str, onnx.TensorProto]) -> None:
        super().__init__()
        self.op_type, self.outputs = node.op_type, list(node.output)
        self.inputs = {at: name for at, name in enumerate(node.input) if name}
        values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.attributes = {key: value.decode() if isinstance(value, bytes) else value for key, value in values.items()}
        self.arrays: dict[int, NDArray[Any]] = {}
        for at, name in self.inputs.items():
            if name in initializers:
                self._keep(at, _widened(numpy_helper.to_array(initializers[name])))

    def _keep(self, at: int, array: NDArray[Any]) -> None:
        is_float = array.dtype == np.float32
        if not is_float or array.size <= _FEW_VALUES:
            self.arrays[at] = array
        if is_float and _LAYERS.search(self.op_type) and at < 3:  # a batch norm's statistics come after
            self.register_parameter(f"input_{at}", nn.Parameter(torch.tensor(array)))
        elif is_float and array.size:
            self.register_buffer(f"input_{at}", torch.tensor(array))

    def forward(self, varying: dict[int, Tensor], images: Tensor, layout: _Layout) -> list[Tensor]:
        weights = {at: getattr(self, f"input_{at}") for at in self.inputs if hasattr(self, f"input_{at}")}
        arrays = {at: layout.constants[name] for at, name in self.inputs.items() if name in layout.constants}
        shapes = {at: layout.shapes[name] for at, name in self.inputs.items()}
        output_shapes = [layout.shapes[name] for name in self.outputs if name]
        call = Call(self.attributes, shapes, output_shapes, varying, weights, arrays | self.arrays, images)
        results = OPERATORS[self.op_type](call)
        return list(map(_stacked, [results] if isinstance(results, Tensor) else results, output_shapes))


class OnnxModule(nn.Module):
    """Takes float32 images with the channels second, and returns the graph's output, or a named tuple of several."""

    def __init__(self, model: onnx.ModelProto, name: str, reference: Reference) -> None:
        """Takes a graph that `reading.py` has brought into one form. Raises ModelError if an operator is lacking."""
        super().__init__()
        graph = model.graph
        self.name, self._reference = name, reference
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        tensor = graph.input[0].type.tensor_type
        self._input = graph.input[0].name
        self.input_type = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        self._sides = sides = [max(side.dim_value, 0) for side in tensor.shape.dim][1:]
        self.channels_last = sides[-1] in (1, 3) and sides[0] not in (1, 3)
        self.input_shape = (sides[-1], *sides[:-1]) if self.channels_last else tuple(sides)
        """That of one image, with the channels first. A side that is free is 0."""
        self.is_half = any(each.data_type == onnx.TensorProto.FLOAT16 for each in graph.initializer)
        nodes = _nodes_on_values(graph)
        self._varying = [self._input, *(name for node in nodes for name in node.output if name)]
        self.outputs = [output.name for output in graph.output]
        if constant := [output for output in self.outputs if output not in self._varying]:
            raise ModelError(f"The output {constant[0]} of {name} does not depend on the image; export it without.")
        self._tuple = namedtuple("Outputs", [_identifier(each) for each in self.outputs], rename=True)  # type: ignore[misc]

        if lacking := sorted(set(map(_full_name, nodes)) - set(OPERATORS)):
            remedy = next(remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, " ".join(lacking)))
            raise ModelError(f"{name} uses the operator {join_first(lacking, 8)}, which deploykit lacks; {remedy}.")
        initializers = {each.name: each for each in graph.initializer}
        self._weight_shapes = {each.name: tuple(each.dims) for each in graph.initializer}
        self.nodes, uses = nn.ModuleDict(), Counter[str]()
        for node in nodes:
            key = _identifier(node.name) or node.op_type
            uses[key] += 1
            is_taken = uses[key] > 1 or hasattr(self.nodes, key)
            self.nodes[f"{key}__{uses[key]}" if is_taken else key] = Node(node, initializers)
        needed = {name for node in nodes for name in node.input}
        self._from_size = sorted(needed - {"", *self._varying, *initializers})
        self._survey = _survey_of(model, self._varying, self._from_size)
        self._layouts: dict[Shape, _Layout] = {}
        self._checksum_as_read = self._checksum()

    def forward(self, images: Tensor) -> Any:
        return self._returned(self.run(images))

    def by_the_file(self, images: Tensor) -> Any:
        """Returns what `forward` should, by running the file itself on each image."""
        each = [self._reference(image[None].numpy()) for image in self._in_own_layout(images)]
        outputs = zip(self.run(images), zip(*each, strict=True), strict=True)
        return self._returned([ours.new_tensor(np.stack(theirs)).reshape(ours.shape) for ours, theirs in outputs])

    def _returned(self, outputs: list[Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else self._tuple(*outputs)

    def run(self, images: Tensor) -> list[Tensor]:
        """Returns the graph's outputs. One that has no axis for the batch gets one."""
        images = self._in_own_layout(images)
        layout = self._layout(tuple(int(side) for side in images.shape[1:]))
        values = {self._input: images}
        for key, node in self.nodes.items():
            assert isinstance(node, Node)
            try:
                varying = {at: values[name] for at, name in node.inputs.items() if name in values}
                values.update(zip(node.outputs, node(varying, images, layout), strict=False))
            except NotImplementedError as error:
                raise ModelError(f"The {node.op_type} node {key} of {self.name} cannot be read: {error}.") from error
        outputs = ((values[name], layout.shapes[name]) for name in self.outputs)
        return [each if shape[:1] in ((), (1,)) else each.reshape(-1, *shape) for each, shape in outputs]

    def _in_own_layout(self, images: Tensor) -> Tensor:
        is_first = int(images.shape[1]) == self.input_shape[0]
        return images.movedim(1, -1) if self.channels_last and is_first else images

    def _layout(self, shape: Shape) -> _Layout:
        """Returns what follows from an image of this shape. Raises ModelError if the graph does not take it."""
        if shape not in self._layouts:
            if any(own not in (0, side) for own, side in zip(self._sides, shape, strict=False)):
                own, given = ("x".join(str(side or "any") for side in each) for each in (self._sides, shape))
                raise ModelError(f"{self.name} takes images of {own}, and not of {given}; give it that size.")
            try:
                found = run_once(self._survey, np.zeros((1, *shape), self.input_type))
            except Exception as error:  # ONNX Runtime has its own exception types
                size = "x".join(map(str, shape))
                raise ModelError(f"{self.name} does not run on one image of {size}: {first_line(error)}.") from error
            count = len(self._varying)
            constants = dict(zip(self._from_size, map(_widened, found[count:]), strict=True))
            shapes = {name: tuple(sides.tolist()) for name, sides in zip(self._varying, found[:count], strict=True)}
            shapes |= {name: array.shape for name, array in constants.items()} | self._weight_shapes
            self._layouts[shape] = _Layout(shapes, constants)
        return self._layouts[shape]

    @property
    def is_as_read(self) -> bool:
        """Whether its weights are still the file's, and no training or checkpoint has changed them."""
        return self._checksum() == self._checksum_as_read

    def _checksum(self) -> list[int]:
        return [zlib.crc32(tensor.cpu().float().numpy().tobytes()) for tensor in self.state_dict().values()]


def run_once(model: bytes, batch: NDArray[Any]) -> list[NDArray[Any]]:
    """Runs a graph on ONNX Runtime as it is written, without optimizing it."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    outputs: list[NDArray[Any]] = session.run(None, {session.get_inputs()[0].name: batch})
    return outputs


def _nodes_on_values(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Returns the nodes that depend on the values of the image, and not only on its size."""
    varying, nodes = {graph.input[0].name}, []
    for node in graph.node:
        has_subgraph = any(each.HasField("g") for each in node.attribute)  # which may read any value
        if has_subgraph or (node.op_type not in ("Shape", "Size") and varying.intersection(node.input)):
            nodes.append(node)
            varying.update(filter(None, node.output))
    return nodes


def _survey_of(model: onnx.ModelProto, shapes_of: Sequence[str], values_of: Sequence[str]) -> bytes:
    """Changes a graph so that it gives these shapes and then these values, and returns it serialized."""
    graph, names = model.graph, {f"{source}/deploykit_shape": source for source in shapes_of}
    graph.node.extend(helper.make_node("Shape", [source], [name]) for name, source in names.items())
    del graph.output[:], graph.value_info[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*names, *values_of))
    serialized: bytes = model.SerializeToString()
    return serialized


def _stacked(tensor: Tensor, shape: Shape) -> Tensor:
    """Reshapes an operator's result only where it must, since the quantizer looks at what follows a layer."""
    if tensor.ndim == len(shape) and tuple(map(int, tensor.shape[1:])) == shape[1:]:
        return tensor
    return tensor.reshape(-1, *shape[1:])


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    """Converts floats to float32, and whole numbers to int64."""
    if array.dtype == np.bool_:
        return array
    return array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")


def _full_name(node: onnx.NodeProto) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")
