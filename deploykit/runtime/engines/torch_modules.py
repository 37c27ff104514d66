"""Loads a bundle's TorchScript or exported program as a PyTorch module, on a device and in the graph's precision."""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from deploykit.common.bundle.graphs import GraphFile
from deploykit.common.host.libraries import import_torchscript
from deploykit.errors import UnavailableError, first_line
from deploykit.runtime.engines import torch_quantizer  # noqa: F401  (an int8 program needs its operator)

Forward: TypeAlias = Callable[[Tensor], list[Tensor]]
"""From a batch to its float32 outputs, in the graph's order."""

_FLOAT32, _FLOAT16 = 6, 5  # TorchScript's numbers for these types


def load_module(graph: GraphFile, device: str) -> Any:
    if graph.kind.format == "program":
        return _module_of(load_program(graph, device))
    # torch.jit is deprecated, and says so. It also refuses a path that is not UTF-8.
    with warnings.catch_warnings(action="ignore"), graph.file.checked_path().open("rb") as file:
        module = import_torchscript().load(file, map_location="cpu")
        if device == "cpu" and graph.precision != "float16":
            return module
        # This makes constants of the weights, and folds batch norms into them while both are still float32.
        module = import_torchscript().freeze(module.eval())
    if graph.precision == "float16":
        _cast_to_half(module.graph)
    _move(module.graph, device)
    return module


def load_program(graph: GraphFile, device: str) -> ExportedProgram:
    with warnings.catch_warnings(action="ignore"), graph.file.checked_path().open("rb") as file:
        try:
            program = torch.export.load(file)
        except Exception as error:
            raise UnavailableError(
                f"torch {torch.__version__} cannot read its exported program ({first_line(error)}); "
                "export the bundle with the torch that will run it"
            ) from error
    return move_to_device_pass(program, device)


def forward_of(module: Callable[[Tensor], Any]) -> Forward:
    def forward(batch: Tensor) -> list[Tensor]:
        # TorchScript's optimizer would compile fused kernels anew for each batch size.
        with torch.no_grad(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            returned = module(batch)
        outputs = [returned] if isinstance(returned, Tensor) else returned
        return [output.float() for output in outputs]

    return forward


def prefer_channels_last(module: Any, example: Tensor) -> None:
    """Lays the convolutions' weights out as tensor cores read them. The activations then follow by themselves.

    A model that takes a `view` across its channels fails that way, and so keeps the usual layout.
    """
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    weights = [weight for weight in weights_of(module) if weight.ndim in layouts]
    for weight in weights:
        weight.data = weight.data.contiguous(memory_format=layouts[weight.ndim])
    try:
        forward_of(module)(example)
    except RuntimeError:
        for weight in weights:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)


def weights_of(module: Any) -> list[Tensor]:
    frozen = _tensor_constants(module.graph).values() if isinstance(module.graph, torch.Graph) else ()
    return [*module.parameters(), *module.buffers(), *frozen]


def _move(graph: Any, device: str) -> None:
    """Moves the tensors, and the constant "cpu" that a trace records for `device=x.device`.

    A scalar stays, as `map_location` would not let it: a trace computes sizes with those, and the host would wait.
    """
    for node, tensor in _tensor_constants(graph).items():
        if tensor.ndim:
            _set_constant(node, tensor.to(device))
    for node in graph.findAllNodes("prim::Constant"):
        if node.output().type().kind() == "DeviceObjType":
            node.s_("value", device)


def _module_of(program: ExportedProgram) -> Any:
    module = program.module(check_guards=False)  # its guards would refuse a batch of one
    for node in list(module.graph.nodes):
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default  # a view would fail on channels-last tensors
        elif node.target is torch.ops.aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
    module.recompile()
    return module


def _cast_to_half(graph: Any) -> None:
    """Casts the weights and the types that the trace recorded. An unfolded batch norm's variance may not fit."""
    for node, tensor in _tensor_constants(graph).items():
        is_of_a_norm = all(use.user.kind() == "aten::batch_norm" for use in node.output().uses())
        if tensor.dtype == torch.float32 and not is_of_a_norm:
            _set_constant(node, tensor.half())
    for node in list(graph.nodes()):
        if node.kind().startswith("aten::") and "dtype" in node.schema():
            _replace_float32_argument(graph, node)


def _replace_float32_argument(graph: Any, node: Any) -> None:
    for position, argument in enumerate(torch._C.parse_schema(node.schema()).arguments):
        if argument.name == "dtype" and node.inputsAt(position).toIValue() == _FLOAT32:
            with graph.insert_point_guard(node):  # a new constant, since other nodes may use this one as a size
                node.replaceInput(position, graph.insertConstant(_FLOAT16))


def _tensor_constants(graph: Any) -> dict[Any, Tensor]:
    values = {node: node.output().toIValue() for node in graph.findAllNodes("prim::Constant")}
    return {node: value for node, value in values.items() if isinstance(value, Tensor)}


def _set_constant(node: Any, tensor: Tensor) -> None:
    node.t_("value", tensor)
    node.output().inferTypeFrom(tensor)
