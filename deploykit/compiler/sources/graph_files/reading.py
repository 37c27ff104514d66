"""Reads an ONNX file, a TorchScript file or an exported program as a module."""

import io
import json
import re
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxscript import optimizer
from torch import nn
from torch.utils._pytree import tree_leaves

from deploykit.common.host.libraries import import_torchscript
from deploykit.common.host.textfiles import as_text
from deploykit.compiler.checkpoints.file_kinds import GRAPHS, kind_of
from deploykit.compiler.sources.graph_files.module import OnnxModule, Reference, run_once
from deploykit.compiler.sources.quiet import quietly
from deploykit.errors import DeploykitError, ModelError, UsageError, first_line
from deploykit.spelling import flag

_OPSET = 20  # the oldest that `operators.py` follows
_QUANTIZED = re.compile(r"QuantizeLinear|DequantizeLinear|^QLinear|^QGemm|Integer|NBits")
_ANY_SIZE = 2**31


def load_graph(
    path: str | PathLike[str], *, allow_pickle: bool = False, input_shape: tuple[int, ...] | None = None
) -> nn.Module:
    """Reads an ONNX file as a module that takes any batch. Wrap it to decode a head of your own, and export that.

    It takes float32 images with the channels second, and returns the file's output, or a named tuple of several.

    Args:
        path: An ONNX file, a TorchScript file, or what `torch.export.save` wrote.
        allow_pickle: Run the last two, which are programs. Only for files that you trust.
        input_shape: The channels, height and width of an image. TorchScript needs it, as does a graph that
            branches on a free size.

    Raises:
        UsageError: There is no such file, or an argument that it needs is missing.
        ModelError: The file is damaged, is quantized, has several inputs, or has an operator that deploykit lacks.

    Example:
        >>> load_graph("yolox_nano.onnx")(torch.zeros(3, 3, 416, 416)).shape
        torch.Size([3, 3549, 85])
    """
    path = Path(path)
    name = as_text(path.name)
    if not path.is_file():
        raise UsageError(f"There is no model file {path}.")
    kind = graph_kind(path)
    if kind is None:
        raise UsageError(f"{name} is neither an ONNX file, nor a TorchScript file, nor an exported program.")
    if kind != "onnx" and not allow_pickle:
        remedy = f"if you trust it, pass {flag('allow_pickle', True)}"
        raise UsageError(f"{name} is {GRAPHS[kind]}, and loading one runs its code; {remedy}.")
    try:
        with quietly():
            model, reference = _onnx_file(path) if kind == "onnx" else _program(path, kind, input_shape)
            return OnnxModule(_in_one_form(model, name, input_shape), name, reference)
    except DeploykitError:
        raise
    except Exception as error:  # each library has its own exception types
        raise ModelError(f"{name} cannot be read as {GRAPHS[kind]}: {first_line(error)}.") from error


def graph_kind(path: Path) -> str | None:
    """Returns the key of `GRAPHS` for a file that holds a finished graph."""
    kind = kind_of(path)
    if kind == "page":
        raise ModelError(f"{path} is a web page or a Git LFS pointer, not a model; download the file itself.")
    if kind in GRAPHS:
        return kind
    return "onnx" if kind == "unknown" and path.suffix.lower() == ".onnx" else None


def _onnx_file(path: Path) -> tuple[onnx.ModelProto, Reference]:
    model = onnx.load(path, format="protobuf")
    tensor = _only_input(model.graph, as_text(path.name)).type.tensor_type
    dtype, batch = helper.tensor_dtype_to_np_dtype(tensor.elem_type), max(tensor.shape.dim[0].dim_value, 1)
    return model, partial(_run_file, model.SerializeToString(), dtype, batch)


def _run_file(model: bytes, dtype: np.dtype[Any], batch: int, image: NDArray[Any]) -> list[NDArray[Any]]:
    image = image.round() if dtype.kind in "iu" else image
    outputs = run_once(model, image.astype(dtype).repeat(batch, axis=0))
    return [np.split(np.atleast_1d(output), batch)[0] for output in outputs]


def _program(path: Path, kind: str, input_shape: tuple[int, ...] | None) -> tuple[onnx.ModelProto, Reference]:
    """Has PyTorch write a program as ONNX, which frees its batch. The program itself stays the reference."""
    if kind == "pt2":
        program = torch.export.load(io.BytesIO(path.read_bytes()))
        exported = torch.onnx.export(program, opset_version=_OPSET, verbose=False)
        assert exported is not None
        (example,) = tree_leaves(program.example_inputs)
        return exported.model_proto, partial(_run_program, program.module().forward, len(example))
    extra = {"config.txt": ""}  # where Ultralytics writes its metadata
    module = import_torchscript().load(io.BytesIO(path.read_bytes()), "cpu", extra).eval().float()
    metadata = json.loads(extra["config.txt"] or "{}")
    if "imgsz" in metadata:
        input_shape = (metadata.get("channels", 3), *metadata["imgsz"])
    if input_shape is None:
        remedy = f"give {flag('input_size', like='H W')} to export, or `input_shape` to load_graph"
        raise UsageError(f"A TorchScript file does not store the size of its input; {remedy}.")
    written: Any = io.BytesIO()
    torch.onnx.export(module, (torch.zeros(1, *input_shape),), written, opset_version=_OPSET, dynamo=False)
    model = onnx.load_from_string(written.getvalue())
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model, partial(_run_program, lambda batch: module(batch), 1)


@torch.no_grad()
def _run_program(program: Any, batch: int, image: NDArray[Any]) -> list[NDArray[Any]]:
    outputs = tree_leaves(program(torch.from_numpy(image.repeat(batch, axis=0))))
    return [output.chunk(batch)[0].numpy() for output in outputs]


def _only_input(graph: onnx.GraphProto, name: str) -> onnx.ValueInfoProto:
    weights = {each.name for each in graph.initializer}  # old files list these among the inputs
    inputs: list[onnx.ValueInfoProto] = [each for each in graph.input if each.name not in weights]
    if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) < 4:
        found = " and ".join(helper.printable_value_info(each).lstrip("%") for each in inputs) or "nothing"
        raise ModelError(f"{name} takes {found}; a model must take one batch of images, and nothing else.")
    return inputs[0]


def _in_one_form(model: onnx.ModelProto, name: str, input_shape: tuple[int, ...] | None) -> onnx.ModelProto:
    """Returns the graph for a single image, in a recent opset, without functions, and with its constants folded."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    if quantized := next((node.op_type for node in model.graph.node if _QUANTIZED.search(node.op_type)), None):
        raise ModelError(f"{name} is already quantized (it has {quantized}); give the float graph that it came from.")
    image = _only_input(model.graph, name)
    _for_one_image(model.graph, image)
    if input_shape and any(node.op_type == "If" for node in model.graph.node):
        free_sides = [side for side in image.type.tensor_type.shape.dim if side.dim_value <= 0]
        for side, length in zip(free_sides, input_shape[-2:], strict=False):
            side.dim_value = length
    model.ir_version = max(model.ir_version, 4)  # the first in which weights need not be inputs
    model = _upgraded(model)

    folded = ir.from_proto(model)
    for _ in range(2):  # the branch of an If is known only once the shapes are
        optimizer.fold_constants(
            folded,
            onnx_shape_inference=True,
            input_size_limit=_ANY_SIZE,
            output_size_limit=_ANY_SIZE,
            should_fold=lambda _: True,
        )
    ir.passes.common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(folded)
    optimizer.remove_unused_nodes(folded)
    return ir.to_proto(folded)


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Converts a graph to `_OPSET`, and mends the two kinds of resize that ONNX's converter gets wrong."""
    opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    for node in model.graph.node:
        rules = {each.s: each for each in node.attribute if node.op_type == "Resize"}
        if {b"tf_half_pixel_for_nn", b"floor"} <= rules.keys():  # opset 13 has dropped it, and these say the same
            rules[b"tf_half_pixel_for_nn"].s, rules[b"floor"].s = b"half_pixel", b"round_prefer_ceil"
    if opset < _OPSET:
        model = onnx.version_converter.convert_version(model, _OPSET)
    for node in model.graph.node:
        if node.op_type == "Resize" and opset < 11:  # which brought other defaults
            old_rules = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            node.attribute.extend(helper.make_attribute(key, value) for key, value in old_rules.items())
    return model


def _for_one_image(graph: onnx.GraphProto, image: onnx.ValueInfoProto) -> None:
    """Makes `image` the only input, with a batch of 1. A larger fixed batch is also taken out of each reshape."""
    sides = image.type.tensor_type.shape.dim
    batch, sides[0].dim_value = sides[0].dim_value, 1
    for other in [each for each in graph.input if each.name != image.name]:
        graph.input.remove(other)
    del graph.value_info[:]
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    constants = {each.name: each for each in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    targets = {node.input[1] for node in graph.node if node.op_type == "Reshape" and node.input[0] not in constants}
    for tensor in (constants[name] for name in targets & set(constants) if batch > 1):
        shape = np.array(numpy_helper.to_array(tensor))
        if shape[0] > 0 and shape[0] % batch == 0:
            shape[0] //= batch
            tensor.CopyFrom(numpy_helper.from_array(shape, tensor.name))
