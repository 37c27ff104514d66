"""Writes a bundle's graphs."""

import copy
import io
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch.export import ExportedProgram

from deploykit.bundle.manifest import Graph, GraphName
from deploykit.core.inputs import InputSpec
from deploykit.core.precision import Precision
from deploykit.errors import UnavailableError, first_line, some
from deploykit.graphs.capture import capture, example_input, quietly, to_onnx
from deploykit.graphs.half import convert_to_half
from deploykit.graphs.network import Network
from deploykit.graphs.plain_operators import PlainOperators
from deploykit.graphs.ranges import large_activations
from deploykit.graphs.tensorrt_rules import check_for_tensorrt
from deploykit.host.libraries import import_torchscript
from deploykit.models.blame import offending_line
from deploykit.preparing.model import PreparedModel
from deploykit.quant.lowering import lower
from deploykit.quant.simulation import Simulation

log = logging.getLogger(__name__)

Samples = Sequence[NDArray[Any]]
"""Batches on which the activations are measured, to know which of them float16 can hold."""


def write_float_graphs(
    folder: Path, start: PreparedModel, program: ExportedProgram, samples: Samples
) -> dict[GraphName, Graph]:
    model, recipe = to_onnx(program), start.recipe
    graphs: dict[GraphName, Graph] = {"float": _save(model, folder / "float.onnx", "float32")}
    try:
        graphs["torchscript"] = _trace(start.network, start.spec, folder / "torchscript.pt")
    except UnavailableError as error:
        log.warning("The bundle has no torchscript.pt: %s.", error)
    fits_half = False
    if recipe.quant == "fp16":
        large = _too_large_for_half(model, samples)
        fits_half = not large
        convert_to_half(model, large)
        check_for_tensorrt(model)
        graphs["gpu"] = _save(model, folder / "gpu.onnx", "float16")
    if recipe.target == "gpu":
        # A program has one type throughout.
        graphs["program"] = _save_program(start.network, start.spec, folder / "program.pt2", half=fits_half)
    return graphs


def write_int8_graphs(
    folder: Path, template: ir.Model, simulation: Simulation, samples: Samples
) -> dict[GraphName, Graph]:
    for_cpu = lower(template, simulation, "cpu")
    # The two graphs name their activations alike, and the CPU's holds them in float32.
    for_gpu = lower(template, simulation, "gpu", _too_large_for_half(for_cpu, samples))
    check_for_tensorrt(for_gpu)
    return {"cpu": _save(for_cpu, folder / "cpu.onnx", "int8"), "gpu": _save(for_gpu, folder / "gpu.onnx", "int8")}


def _too_large_for_half(model: ir.Model, samples: Samples) -> set[str]:
    large = large_activations(model, samples)
    if large:
        log.info("On a GPU these activations stay in float32, since float16 is too small: %s.", some(sorted(large)))
    return large


def _save_program(network: Network, spec: InputSpec, path: Path, half: bool) -> Graph:
    """For Torch-TensorRT, which takes its precision from the program's types."""
    program = capture(copy.deepcopy(network).half() if half else network, spec)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds the paths of the machine that exported
    with quietly():
        torch.export.save(program, whole := io.BytesIO())
    path.write_bytes(whole.getbuffer())  # torch's own writer would not say that the disk is full
    return Graph(file=path.name, precision="float16" if half else "float32")


def _save(model: ir.Model, path: Path, precision: Precision) -> Graph:
    ir.save(model, path)
    return Graph(file=path.name, precision=precision)


def _trace(network: Network, spec: InputSpec, path: Path) -> Graph:
    torchscript = import_torchscript()
    try:
        with quietly(), torch.no_grad(), PlainOperators({}):
            traced = torchscript.trace(network, example_input(spec), check_trace=False)
    except Exception as error:
        where = offending_line(error)
        raise UnavailableError(f"the model cannot be traced{where} ({first_line(error)})") from error
    with quietly():
        torchscript.save(traced, whole := io.BytesIO())
    # Its debugging records hold the model's source, with the paths of the machine that exported.
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(entry.filename), source.read(entry))
    return Graph(file=path.name, precision="float32")
