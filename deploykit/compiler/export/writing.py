"""The steps that write a bundle's graphs and probes."""

import copy
import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import onnx
import onnx_ir as ir
from torch.export import ExportedProgram

from deploykit.common.bundle import graphs as kinds
from deploykit.common.bundle.graphs import FULL, Graph, GraphKind
from deploykit.common.bundle.manifest import TABLE_FILE, Manifest, Quantization
from deploykit.common.bundle.measurements import GateLimits
from deploykit.common.bundle.probes import Probes, probes_file
from deploykit.common.config.schema import Recipe
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.inputs import ExportInputs
from deploykit.compiler.export.probing import range_samples, real_probes, synthetic_probes, with_simulation
from deploykit.compiler.export.quantizing import Quantized
from deploykit.compiler.graphs.capture import to_onnx
from deploykit.compiler.graphs.half import convert_to_half, large_activations
from deploykit.compiler.graphs.tensorrt_rules import check_for_tensorrt
from deploykit.compiler.graphs.torch_files import write_graph_as_torchscript, write_program, write_torchscript
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.quant.fake_quantized import fake_quantized
from deploykit.compiler.quant.lowering import lower
from deploykit.compiler.quant.simulation import Simulation
from deploykit.errors import GateError, UnavailableError, first_line, join_first
from deploykit.version import __version__

log = logging.getLogger(__name__)
METADATA_VERSION = 1


def write_float_graphs(
    folder: Path, plan: Plan, model: PreparedModel, inputs: ExportInputs, program: ExportedProgram
) -> Draft:
    """Writes a whole float bundle, and returns it as the first draft."""
    probes = [synthetic_probes(model)]
    if inputs.verdict:
        probes.append(real_probes(model, inputs.verdict))
    manifest = Manifest(
        deploykit_version=__version__,
        created=datetime.now(UTC).replace(microsecond=0),
        model=model.origin,
        meaning=model.task.meaning,
        outputs=model.task.outputs,
        reference="float",
        input=model.spec,
        preprocessing=model.preprocessing,
        sampling=model.sampling,
        quantization=Quantization(method=plan.recipe.quant, target=plan.recipe.target),
        graphs=_float_graphs(folder, plan.recipe, model, program, probes),
        files={},
        gate=GateLimits(kept=plan.gate.kept, agreement=plan.gate.agreement, cosine=plan.gate.cosine),
        classes=model.classes,
    )
    draft = Draft(plan, model, inputs, folder, manifest, tuple(probes))
    return _with_probes_written(draft.with_files(*(graph.file for graph in manifest.graphs.values())))


def write_int8_graphs(draft: Draft, quantized: Quantized, also_float: Collection[str] = ()) -> Draft:
    """Lowers the simulation for both targets. The layers `also_float` are those that repair leaves unquantized."""
    simulation, folder = quantized.simulation, draft.folder
    graphs, large = write_lowered(folder, FULL, quantized.template, simulation, draft.model, draft.probes, also_float)
    graphs |= _quantized_torchscript(draft, simulation, also_float)
    quantized.table.write(folder / TABLE_FILE)

    in_float = simulation.float_layers("cpu", also_float)
    float_layers = tuple(layer.name for layer in simulation.layers if layer.name in in_float)
    record = quantized.record.model_copy(update={"float_layers": float_layers})
    probes = tuple(with_simulation(each, simulation, draft.model, also_float) for each in draft.probes)
    draft = replace(draft, probes=probes)
    in_half = _torchscript_in_half(draft.manifest.graphs, large)
    draft = draft.with_manifest(graphs=draft.manifest.graphs | in_half | graphs, quantization=record)
    return _with_probes_written(draft.with_files(TABLE_FILE, *(graph.file for graph in graphs.values())))


def write_lowered(
    folder: Path,
    variant: str,
    template: ir.Model,
    simulation: Simulation,
    model: PreparedModel,
    probes: Sequence[Probes],
    also_float: Collection[str],
) -> tuple[dict[str, Graph], set[str]]:
    """Writes a variant's int8 graphs, and returns them with the activations that are too large for float16."""
    for_cpu = lower(template, simulation, "cpu", also_float=also_float)
    # The two graphs name their activations alike, and the CPU's holds them in float32.
    large = _too_large_for_half(for_cpu, model, probes)
    for_gpu = lower(template, simulation, "gpu", large, also_float)
    check_for_tensorrt(for_gpu)

    graphs = {}
    for lowered, kind in ((for_cpu, kinds.ONNX_INT8_FOR_CPU), (for_gpu, kinds.ONNX_INT8_FOR_GPU)):
        name = f"{kind.grid}" if variant == FULL else f"{kind.grid}.{variant}"
        graphs[name] = _save(lowered, folder / f"{name}.onnx", kind, model).model_copy(update={"variant": variant})
    return graphs, large


def _float_graphs(
    folder: Path, recipe: Recipe, model: PreparedModel, program: ExportedProgram, probes: Sequence[Probes]
) -> dict[str, Graph]:
    onnx_model = to_onnx(program, model.objective.output_names)
    graphs = {"float": _save(onnx_model, folder / "float.onnx", kinds.ONNX_FLOAT32, model)}
    try:
        write_torchscript(model.network, model.spec, folder / "torchscript.pt")
        graphs["torchscript"] = Graph.of("torchscript.pt", kinds.TORCHSCRIPT_FLOAT32)
    except UnavailableError as error:
        log.warning("The bundle has no torchscript.pt: %s.", error)

    all_fits_half = False
    if recipe.quant == "fp16" or (recipe.is_int8 and recipe.target == "gpu"):  # there, int8 must beat float16
        large = _too_large_for_half(onnx_model, model, probes)
        all_fits_half = not large
        convert_to_half(onnx_model, large)
        check_for_tensorrt(onnx_model)
        name = "half" if recipe.is_int8 else "gpu"
        graphs[name] = _save(onnx_model, folder / f"{name}.onnx", kinds.ONNX_FLOAT16, model)
        graphs |= _torchscript_in_half(graphs, large)

    if recipe.target == "gpu":
        network, kind = model.network, kinds.PROGRAM_FLOAT32
        if all_fits_half:  # a program has one type throughout
            network, kind = copy.deepcopy(network).half(), kinds.PROGRAM_FLOAT16
        write_program(network, model.spec, folder / "program.pt2")
        graphs["program"] = Graph.of("program.pt2", kind)
    return graphs


def _torchscript_in_half(graphs: Mapping[str, Graph], large: Collection[str]) -> dict[str, Graph]:
    """Lets the `torch` runtime cast the float file to float16, if no activation is too `large` for that."""
    if large or "torchscript" not in graphs:
        return {}
    return {"torchscript_half": Graph.of(graphs["torchscript"].file, kinds.TORCHSCRIPT_FLOAT16)}


def _quantized_torchscript(draft: Draft, simulation: Simulation, also_float: Collection[str]) -> dict[str, Graph]:
    target, path = draft.plan.recipe.target, draft.folder / "torchscript_int8.pt"
    try:
        write_graph_as_torchscript(fake_quantized(simulation, target, also_float), path)
    except UnavailableError as error:
        log.warning("The bundle has no %s: %s.", path.name, error)
        return {}
    return {"torchscript_int8": Graph.of(path.name, GraphKind("torchscript", "int8", target))}


def _with_probes_written(draft: Draft) -> Draft:
    name = probes_file(FULL)
    draft.probes[0].write(draft.folder / name)
    return draft.with_files(name)


def _too_large_for_half(graph: ir.Model, model: PreparedModel, probes: Sequence[Probes]) -> set[str]:
    large = large_activations(graph, range_samples(model, probes))
    if large:
        log.info(
            "On a GPU these activations stay in float32, since float16 is too small: %s.", join_first(sorted(large))
        )
    return large


def _save(graph: ir.Model, path: Path, kind: GraphKind, model: PreparedModel) -> Graph:
    graph.metadata_props.update(_metadata(model))
    ir.save(graph, path)
    try:
        onnx.checker.check_model(path.read_bytes())  # the checker takes no path that is not UTF-8
    except onnx.checker.ValidationError as error:
        raise GateError(f"{path.name} does not pass ONNX's checker: {first_line(error)}.") from error
    return Graph.of(path.name, kind)


def _metadata(model: PreparedModel) -> dict[str, str]:
    """Describes an ONNX graph in values of JSON, so that a program needs no other file of the bundle to run it.

    The threshold is left out, because `eval --save` changes it in the manifest alone.
    """
    meaning, steps = model.task.meaning, model.preprocessing
    if model.spec.layout == "uint8_nhwc" and steps.channel_order == "bgr":  # the graph takes RGB, and swaps it itself
        steps = steps.model_copy(update={"channel_order": "rgb", "mean": steps.mean[::-1], "std": steps.std[::-1]})
    values = {
        "format_version": METADATA_VERSION,
        "model": model.origin.name,
        "task": model.task.name,
        "score": meaning.score,
        "inside": meaning.final_activation,
        "background": meaning.background,
        "nms": meaning.nms,
        "agnostic_nms": meaning.agnostic_nms,
        "best_class_only": meaning.best_class_only,
        "licence": model.origin.licence,
        "labels": model.classes.labels,
        "input": model.spec.model_dump(mode="json"),
        "preprocessing": steps.model_dump(mode="json"),
        "sampling": model.sampling.model_dump(mode="json"),
    }
    return {f"deploykit.{key}": json.dumps(value) for key, value in values.items()}
