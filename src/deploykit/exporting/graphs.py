"""Writes a bundle's graphs."""

import copy
import io
import zipfile
from pathlib import Path

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from deploykit.bundle.manifest import Graph, GraphName
from deploykit.config.schema import Recipe
from deploykit.errors import ModelError, first_line
from deploykit.models.blame import offending_line
from deploykit.models.network import Network
from deploykit.quant.capture import capture, example_input, quietly, to_onnx
from deploykit.quant.half import convert_to_half
from deploykit.quant.lowering import lower
from deploykit.quant.simulation import Simulation
from deploykit.quant.tensorrt_rules import check_for_tensorrt
from deploykit.spec import InputSpec, Precision


def write_float_graphs(
    folder: Path, network: Network, program: ExportedProgram, spec: InputSpec, recipe: Recipe
) -> dict[GraphName, Graph]:
    model = to_onnx(program)
    graphs: dict[GraphName, Graph] = {
        "float": _save(model, folder / "float.onnx", "float32"),
        "torchscript": _trace(network, spec, folder / "torchscript.pt"),
    }
    if recipe.quant == "fp16":
        convert_to_half(model)
        check_for_tensorrt(model)
        graphs["gpu"] = _save(model, folder / "gpu.onnx", "float16")
    if recipe.target == "gpu":
        graphs["program"] = _save_program(network, spec, folder / "program.pt2", half=recipe.quant == "fp16")
    return graphs


def write_int8_graphs(folder: Path, template: ir.Model, simulation: Simulation) -> dict[GraphName, Graph]:
    for_cpu, for_gpu = lower(template, simulation, "cpu"), lower(template, simulation, "gpu")
    check_for_tensorrt(for_gpu)
    return {"cpu": _save(for_cpu, folder / "cpu.onnx", "int8"), "gpu": _save(for_gpu, folder / "gpu.onnx", "int8")}


def _save_program(network: Network, spec: InputSpec, path: Path, half: bool) -> Graph:
    """For Torch-TensorRT, which takes its precision from the program's types."""
    program = capture(copy.deepcopy(network).half() if half else network, spec)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds the paths of the machine that exported
    with quietly():
        torch.export.save(program, path)
    return Graph(file=path.name, precision="float16" if half else "float32")


def _save(model: ir.Model, path: Path, precision: Precision) -> Graph:
    ir.save(model, path)
    return Graph(file=path.name, precision=precision)


def _trace(network: Network, spec: InputSpec, path: Path) -> Graph:
    try:
        with quietly(), torch.no_grad():
            traced = torch.jit.trace(network, example_input(spec), check_trace=False)
    except Exception as error:
        where = offending_line(error)
        raise ModelError(f"The model cannot be traced to TorchScript{where}: {first_line(error)}.") from error
    with quietly():
        torch.jit.save(traced, whole := io.BytesIO())
    # Its debugging records hold the model's source, with the paths of the machine that exported.
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(entry.filename), source.read(entry))
    return Graph(file=path.name, precision="float32")
