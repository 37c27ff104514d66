"""Writes a network in PyTorch's own two formats. Neither file holds a path of the machine that wrote it."""

import io
import zipfile
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from deploykit.common.core.inputs import InputSpec
from deploykit.common.host.libraries import import_torchscript
from deploykit.compiler.graphs.capture import capture, example_input
from deploykit.compiler.graphs.plain_operators import PlainOperators
from deploykit.compiler.sources.blame import offending_line
from deploykit.compiler.sources.quiet import quietly
from deploykit.errors import UnavailableError, first_line
from deploykit.runtime.engines.torch_quantizer import QUANTIZE_DEQUANTIZE

_BATCH_TOLERANCE = 1e-2  # of the largest value; a wrong batch size mixes up whole rows


def write_program(network: nn.Module, spec: InputSpec, path: Path) -> None:
    """Writes an exported program for Torch-TensorRT, which takes its precision from the program's types."""
    program = capture(network, spec)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    saved = io.BytesIO()
    with quietly():
        torch.export.save(program, saved)
    path.write_bytes(saved.getbuffer())  # torch's own writer would not say that the disk is full


def in_half(module: fx.GraphModule) -> fx.GraphModule:
    """Casts a graph of operators to float16. The scales of its quantizers stay in float32."""
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _halved_type)
        if "device" in node.kwargs and "dtype" not in node.kwargs and node.meta["val"].dtype == torch.float32:
            node.update_kwarg("dtype", torch.float16)  # it creates a tensor, of the default type
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = attrgetter(node.target)(module)
        is_a_scale = all(user.target is QUANTIZE_DEQUANTIZE and user.args[1] is node for user in node.users)
        if tensor.dtype == torch.float32 and not is_a_scale:
            node.target = f"{node.name}_half"  # a new tensor, since the simulation shares this one
            module.register_buffer(node.target, tensor.detach().half())
    return fx.GraphModule(module, module.graph)  # which keeps only the attributes that are still used


def _halved_type(argument: Any) -> Any:
    return torch.float16 if argument is torch.float32 else argument


def write_torchscript(network: nn.Module, spec: InputSpec, path: Path) -> None:
    """Traces a network and writes it as TorchScript. Raises UnavailableError if no trace can follow it."""
    torchscript = import_torchscript()
    try:
        with quietly(), torch.no_grad(), PlainOperators({}):
            traced = torchscript.trace(network, example_input(spec), check_trace=False)
    except Exception as error:
        raise UnavailableError(f"the model cannot be traced{offending_line(error)} ({first_line(error)})") from error
    if symptom := _symptom_of_fixed_batch(traced, spec):
        raise UnavailableError(f"its trace keeps one batch size, as it does after `int(x.size(0))` ({symptom})")
    _save_torchscript(traced, path)


@torch.no_grad()
def _symptom_of_fixed_batch(traced: nn.Module, spec: InputSpec) -> str | None:
    """Says what goes wrong when the trace gets a single input, or returns None if it answers as in a pair."""
    pair = example_input(spec)
    pair.view(-1).copy_(torch.arange(pair.numel()) % 251)
    try:
        with quietly():
            alone, together = tree_leaves(traced(pair[:1])), tree_leaves(traced(pair))
    except RuntimeError as error:
        return str(error).strip().splitlines()[-1]  # TorchScript's own traceback comes first

    def differs(one: Tensor, both: Tensor) -> bool:
        return one.shape != both[:1].shape or bool((one - both[:1]).abs().max() > _BATCH_TOLERANCE * both.abs().max())

    return "a single input gets another answer" if any(map(differs, alone, together)) else None


def write_graph_as_torchscript(module: fx.GraphModule, path: Path) -> None:
    """Compiles a graph of ATen operators, which it changes. A trace would take their batch size for a constant.

    Raises:
        UnavailableError: TorchScript cannot express the graph.
    """
    torchscript = import_torchscript()
    _make_scriptable(module)
    try:
        with quietly():
            scripted = torchscript.script(module)
    except Exception as error:
        raise UnavailableError(f"TorchScript cannot compile it ({first_line(error)})") from error
    _save_torchscript(scripted, path)


def _make_scriptable(module: fx.GraphModule) -> None:
    graph = module.graph
    (pixels,) = graph.find_nodes(op="placeholder")
    with graph.inserting_after(pixels):
        device = graph.call_function(getattr, (pixels, "device"))
    for node in graph.nodes:
        node.target = getattr(node.target, "overloadpacket", node.target)  # TorchScript picks the overload itself
        if "device" in node.kwargs:  # capture bakes the CPU into each operator that creates a tensor
            node.update_kwarg("device", device)
    module.recompile()


def _save_torchscript(module: nn.Module, path: Path) -> None:
    saved = io.BytesIO()
    with quietly():
        import_torchscript().save(module, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):  # these hold the model's source, with its paths
                target.writestr(zipfile.ZipInfo(entry.filename), source.read(entry))
