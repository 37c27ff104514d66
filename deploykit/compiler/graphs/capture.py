"""Captures a network with torch.export, with a dynamic batch, and writes what was captured as ONNX."""

import copy
import re
import traceback
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass, RemoveUnusedNodesPass
from onnxscript.optimizer import fold_constants
from torch import fx, nn
from torch._export.utils import _is_cia_op, _is_preservable_cia_op
from torch._ops import OpOverload
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from deploykit.common.core.inputs import INPUT_NAME, InputSpec
from deploykit.compiler.graphs.plain_operators import PlainOperators, SourceLine, constants_of
from deploykit.compiler.sources.blame import innermost_line, offending_line
from deploykit.compiler.sources.quiet import quietly
from deploykit.errors import DeploykitError, GateError, ModelError, first_line

aten = torch.ops.aten
OPSET = 20  # the first with Gelu
_LARGEST_ONNX_BYTES = 2**31 - 2**24


def example_input(spec: InputSpec) -> torch.Tensor:
    """Returns a batch of two, because torch.export treats a size of one as a constant."""
    return torch.zeros(2, *spec.shape, dtype=getattr(torch, spec.dtype))


def tracing_failure(cause: str) -> GateError:
    return GateError(f"Parity failed at 'eager model -> traced graph': {cause}.")


def capture(network: nn.Module, spec: InputSpec, functional: bool = False) -> ExportedProgram:
    """Captures a network as a program in which no operator changes its input, so that nodes can be replaced.

    Saying that the network is `functional` already saves a pass over the program.

    Raises:
        GateError: The network branches on its data, or fixes its batch size.
        ModelError: torch.export fails for another reason.
    """
    example = example_input(spec)

    def export(constants: Mapping[SourceLine, Sequence[object]]) -> ExportedProgram:
        with PlainOperators(constants):
            return torch.export.export(network, (example,), dynamic_shapes=({0: Dim.DYNAMIC},))

    try:
        with quietly(), _noting_fixed_sizes() as lines:
            try:
                program = export({})
            except GuardOnDataDependentSymNode:
                program = export(constants_of(network, example))
            return program if functional else program.run_decompositions({})
    except DeploykitError:
        raise
    except GuardOnDataDependentSymNode as error:
        raise tracing_failure(
            f"it branches on its data{offending_line(error)}; a graph would keep one branch, so use torch.where"
        ) from error
    except Exception as error:
        if re.search("specialized it to|Constraints violated", str(error)):
            remedy = "use -1 or x.shape[0], and neither loop over the batch nor take int() of its size"
            raise tracing_failure(f"it fixes its batch size{next(iter(lines), '')}; {remedy}") from error
        raise ModelError(f"The model cannot be captured{offending_line(error)}: {first_line(error)}.") from error


@contextmanager
def _noting_fixed_sizes() -> Iterator[list[str]]:
    """Lists the lines at which the batch size becomes a constant. torch.export objects only after the model has run."""
    lines: list[str] = []
    set_replacement = ShapeEnv._set_replacement

    def noting(shapes: ShapeEnv, symbol: Any, value: Any, *others: Any, **options: Any) -> None:
        if value.is_number and not shapes.is_unbacked_symint(symbol):
            lines.append(innermost_line(traceback.extract_stack()))
        set_replacement(shapes, symbol, value, *others, **options)

    with mock.patch.object(ShapeEnv, "_set_replacement", noting):
        yield lines


def to_onnx(program: ExportedProgram, output_names: Sequence[str]) -> ir.Model:
    """Converts a program to ONNX, with the first axis of its input and its outputs named `batch`.

    Raises:
        ModelError: The weights exceed 2 GB, or the exporter fails.
    """
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > _LARGEST_ONNX_BYTES:
        raise ModelError("The model's weights exceed the 2 GB that one ONNX file holds.")
    try:
        with quietly():
            exported = torch.onnx.export(
                _for_the_exporter(program),
                input_names=[INPUT_NAME],
                output_names=output_names,
                opset_version=OPSET,
                verbose=False,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if lacking := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", str(cause)):
            raise ModelError(
                f"The model uses {lacking[1]}, which PyTorch's ONNX exporter lacks; "
                "write that step with other operators."
            ) from error
        raise ModelError(f"The model cannot be written as ONNX: {first_line(cause)}.") from error
    assert exported is not None
    model = exported.model
    if any(map(_reads_float64, model.graph)):  # as RT-DETR's position embedding does, which TensorRT would refuse
        with quietly():
            fold_constants(model, should_fold=_reads_float64)
        RemoveUnusedNodesPass()(model)
    # The exporter's notes hold stack traces, with the paths of the machine that exported.
    ClearMetadataAndDocStringPass()(model)
    NameFixPass()(model)  # it names values after operators, so an `nn.Embedding` clashes with the output `embedding`
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        value.shape = ir.Shape(["batch", *value.shape[1:]])
    return model


def _reads_float64(node: ir.Node) -> bool:
    return any(value is not None and value.dtype == ir.DataType.DOUBLE for value in node.inputs)


def _for_the_exporter(program: ExportedProgram) -> ExportedProgram:
    """Copies a program but for its weights, and spares the ONNX exporter a trace that would change nothing.

    The exporter traces each program again to decompose it, which takes most of its time.
    """
    own = copy.copy(program)
    own._graph_module = copy.deepcopy(program.graph_module)
    _copy_before_views(own.graph_module)
    decompose = own.run_decompositions

    def decompose_if_needed(table: dict[Any, Any]) -> ExportedProgram:
        return decompose(table) if any(_needs_tracing(node, table) for node in own.graph.nodes) else own

    vars(own)["run_decompositions"] = decompose_if_needed
    return own


def _needs_tracing(node: fx.Node, decomposed: Container[object]) -> bool:
    """Tells whether a trace would replace a node. It also replaces what changes or aliases its input, unasked."""
    op = node.target
    if op is aten.sym_size.int:
        return False
    if op is aten.reshape.default:  # untraced, the exporter writes it without `allowzero`, and only for real numbers
        return 0 in node.args[1] or node.meta["val"].is_complex()  # type: ignore[operator]
    if not isinstance(op, OpOverload):
        return node.op == "get_attr"  # a subgraph
    return op in decomposed or op._schema.is_mutable or (_is_cia_op(op) and not _is_preservable_cia_op(op))


def _copy_before_views(module: fx.GraphModule) -> None:
    """Puts a contiguous copy before each view of a transposed tensor, if the graph has attention with a bias.

    Capture makes a view of a reshape where the strides allow it. The exporter computes such attention, as in Swin and
    BEiT, with other strides. The copy leaves no trace in ONNX.
    """
    graph = module.graph
    attentions = graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    if not any(len(node.args) > 3 and node.args[3] is not None for node in attentions):
        return
    for view in [node for node in graph.nodes if node.target in (aten.view.default, aten.reshape.default)]:
        if view.all_input_nodes[0].target in (aten.transpose.int, aten.permute.default):
            make_input_contiguous(view)
    module.recompile()


def make_input_contiguous(node: fx.Node) -> None:
    """Gives a node a contiguous copy of its first input."""
    source = node.all_input_nodes[0]
    with node.graph.inserting_before(node):
        clone = node.graph.call_function(aten.clone.default, (source,), {"memory_format": torch.contiguous_format})
    clone.meta.update(source.meta)
    node.replace_input_with(source, clone)
