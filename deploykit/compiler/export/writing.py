"""The steps that write a bundle's graphs and probes."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import onnx
import onnx_ir as ir
from torch import nn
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
from deploykit.compiler.graphs.capture import capture, to_onnx
from deploykit.compiler.graphs.condensed import WithCondensed, append_condensed
from deploykit.compiler.graphs.half import convert_to_half, large_activations
from deploykit.compiler.graphs.tensorrt_rules import check_for_tensorrt
from deploykit.compiler.graphs.torch_files import in_half, write_graph_as_torchscript, write_program, write_torchscript
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.objectives.condensing import Condensing
from deploykit.compiler.planning.plan import Plan
from deploykit.compiler.quant.fake_quantized import fake_quantized, for_torch_tensorrt, with_folded_norms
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
    model, for_a_gpu = draft.model, draft.plan.recipe.target == "gpu"
    graphs, large = write_lowered(
        folder, FULL, quantized.template, simulation, model, draft.probes, also_float, condenses=for_a_gpu
    )
    graphs |= _quantized_torchscript(draft, simulation, also_float)
    if for_a_gpu:
        module = for_torch_tensorrt(simulation, also_float)
        module = module if large else in_half(module)  # a program has one float type throughout
        graphs["program_int8"] = _save_program(module, folder / "program_int8.pt2", kinds.PROGRAM_INT8, model)
    quantized.table.write(folder / TABLE_FILE)

    in_float = simulation.float_layers("cpu", also_float)
    float_layers = tuple(layer.name for layer in simulation.layers if layer.name in in_float)
    record = quantized.record.model_copy(update={"float_layers": float_layers})
    probes = tuple(with_simulation(each, simulation, model, also_float) for each in draft.probes)
    draft = replace(draft, probes=probes)
    halved = _torchscript_in_half(draft.manifest.graphs, large)
    draft = draft.with_manifest(graphs=draft.manifest.graphs | halved | graphs, quantization=record)
    return _with_probes_written(draft.with_files(TABLE_FILE, *(graph.file for graph in graphs.values())))


def write_lowered(
    folder: Path,
    variant: str,
    template: ir.Model,
    simulation: Simulation,
    model: PreparedModel,
    probes: Sequence[Probes],
    also_float: Collection[str],
    condenses: bool = False,
) -> tuple[dict[str, Graph], set[str]]:
    """Writes a variant's int8 graphs, and returns them with the activations that are too large for float16."""
    for_cpu = lower(template, simulation, "cpu", also_float=also_float)
    # The two graphs name their activations alike, and the CPU's holds them in float32.
    large = _too_large_for_half(for_cpu, model, probes)
    for_gpu = lower(template, simulation, "gpu", large, also_float)
    cpu, gpu = (grid if variant == FULL else f"{grid}.{variant}" for grid in ("cpu", "gpu"))
    graphs = {
        cpu: _save(for_cpu, folder / f"{cpu}.onnx", kinds.ONNX_INT8_FOR_CPU, model),
        gpu: _save_for_gpu(for_gpu, folder / f"{gpu}.onnx", kinds.ONNX_INT8_FOR_GPU, model, condenses),
    }
    return {name: graph.model_copy(update={"variant": variant}) for name, graph in graphs.items()}, large


def write_float_variant(folder: Path, variant: str, model: PreparedModel) -> dict[str, Graph]:
    graph = to_onnx(capture(model.network, model.spec), model.objective.output_names)
    saved = _save(graph, folder / f"float.{variant}.onnx", kinds.ONNX_FLOAT32, model)
    return {f"float.{variant}": saved.model_copy(update={"variant": variant})}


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
        name, condenses = "half" if recipe.is_int8 else "gpu", recipe.target == "gpu"
        graphs[name] = _save_for_gpu(onnx_model, folder / f"{name}.onnx", kinds.ONNX_FLOAT16, model, condenses)
        graphs |= _torchscript_in_half(graphs, large)

    if recipe.target == "gpu":
        path = folder / "program.pt2"
        if all_fits_half:  # its ranges were measured with the norms folded, and their variances may not fit
            graphs["program"] = _save_program(in_half(with_folded_norms(program)), path, kinds.PROGRAM_FLOAT16, model)
        else:
            graphs["program"] = _save_program(model.network, path, kinds.PROGRAM_FLOAT32, model)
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


def _save_program(network: nn.Module, path: Path, kind: GraphKind, model: PreparedModel) -> Graph:
    condensing = Condensing(model.task.meaning)
    write_program(WithCondensed(network, condensing), model.spec, path)
    return Graph.of(path.name, kind, condensing.outputs)


def _save_for_gpu(graph: ir.Model, path: Path, kind: GraphKind, model: PreparedModel, condenses: bool) -> Graph:
    condensing = Condensing(model.task.meaning)
    condensed = condensing.outputs if condenses else ()
    if condensed:
        append_condensed(graph, condensing)
    check_for_tensorrt(graph)
    return _save(graph, path, kind, model).model_copy(update={"condensed": condensed})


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
