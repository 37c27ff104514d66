"""Which graph of a bundle is checked on which engine, and which of them the accuracy gate measures."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from deploykit.common.bundle.graphs import (
    MADE_FOR_A_GPU,
    ONNX_FASTEST_FIRST,
    ONNX_INT8_FOR_GPU,
    TORCHSCRIPT_INT8_FOR_GPU,
    GraphFile,
)
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.machine import CPU, Device
from deploykit.errors import GateError, UnavailableError
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.openvino import OpenVinoRuntime
from deploykit.runtime.engines.registry import BEST_FIRST, devices, listed_cpu_graphs, open_checked
from deploykit.runtime.engines.torchscript import TorchScriptRuntime
from deploykit.runtime.inference.cascade import Cascade

log = logging.getLogger(__name__)


class Pairing(NamedTuple):
    graph: GraphFile
    runtime: type[Runtime]
    device: Device

    @property
    def engine_name(self) -> str:
        if self.device == CPU:
            return self.runtime.name
        return f"{self.runtime.name} ({self.device})"

    @property
    def is_installed(self) -> bool:
        try:
            self.runtime.require_for(self.graph.kind, self.device)
        except UnavailableError:
            return False
        return True


def all_pairings(bundle: Bundle, device: Device, with_torch: bool) -> list[Pairing]:
    """Pairs each graph with each runtime that takes it here: float first, so the earliest fault is the first row."""
    graphs = [bundle.graph(name) for name in bundle.manifest.graphs]
    found = []
    for place in dict.fromkeys([CPU, *devices(device)]):
        found += [each for each in _pairings_on(place, graphs) if with_torch or not each.runtime.needs_torch]
    for kind in (graph.kind for graph in listed_cpu_graphs(bundle) if graph.kind.in_bfloat16):
        of_variants = (bundle.find_graph(kind, variant.name) for variant in bundle.manifest.variants)
        found += [Pairing(graph, OpenVinoRuntime, CPU) for graph in of_variants if graph]
    # ONNX Runtime can run a GPU's graph on a CPU, slowly. That checks it where there is no GPU.
    found += [Pairing(graph, OnnxRuntime, CPU) for graph in graphs if graph.kind in MADE_FOR_A_GPU]
    return sorted(found, key=lambda each: (each.graph.precision != "float32", each.graph.kind in MADE_FOR_A_GPU))


def gated_graph(bundle: Bundle) -> GraphFile:
    """Finds the graph that answers on the export's target, in the first of its precisions that runs here."""
    target = bundle.manifest.quantization.target
    own = [ONNX_INT8_FOR_GPU] if target == "gpu" else [graph.kind for graph in listed_cpu_graphs(bundle)]
    # A bundle that was packed for the other target holds only that target's graph.
    graph = bundle.first_graph([*own, *ONNX_FASTEST_FIRST["gpu"], *ONNX_FASTEST_FIRST["cpu"]])
    assert graph is not None  # every variant has an ONNX graph
    return graph


def target_gpu_pairing(bundle: Bundle, device: Device) -> Pairing | None:
    """Finds the best GPU runtime that is installed and takes the gated graph, if that is meant for a GPU."""
    graph, place = gated_graph(bundle), devices(device)[0]
    is_for_a_gpu = graph.kind in MADE_FOR_A_GPU or bundle.manifest.quantization.target == "gpu"
    if place.kind != "cuda" or not is_for_a_gpu:
        return None
    return next((each for each in _pairings_on(place, [graph]) if each.is_installed), None)


def open_tested(bundle: Bundle, device: Device) -> Cascade:
    """Opens the bundle's cascade, with the gated graph in its own precision."""
    graph = gated_graph(bundle)
    if on_gpu := target_gpu_pairing(bundle, device):
        pairings = [on_gpu]
    elif graph.kind in MADE_FOR_A_GPU:
        log.info(
            "No GPU runtime here takes the %s graph, so it is measured on the CPU, which is slow.", graph.precision
        )
        pairings = [_stand_in_for(bundle, graph)]
    else:
        pairings = _pairings_on(CPU, [graph])
    return Cascade.ending_in(bundle, _first_that_works(bundle, pairings))


def open_rivals(bundle: Bundle, tested: Cascade) -> Iterator[Cascade]:
    """Opens the bundle in each further precision that `auto` may find faster than `tested` on this CPU."""
    if tested.engine.device != CPU or bundle.manifest.quantization.target == "gpu":
        return
    for graph in listed_cpu_graphs(bundle):
        if graph.precision != "float32" and graph.kind != tested.engine.graph.kind:
            yield Cascade.ending_in(bundle, _first_that_works(bundle, _pairings_on(CPU, [graph])))


def open_reference(bundle: Bundle, tested: Cascade) -> Cascade:
    """Opens the user's float model: on the device of `tested` if that takes no slow build, or else on the CPU."""
    if len(tested.variants) == 1 and tested.engine.graph == bundle.reference:
        return tested
    pairings = []
    for place in dict.fromkeys([tested.engine.device, CPU]):
        pairings += [each for each in _pairings_on(place, [bundle.reference]) if not each.runtime.builds_slowly]
    return Cascade.of_one(bundle, _first_that_works(bundle, pairings))


def _stand_in_for(bundle: Bundle, graph: GraphFile) -> Pairing:
    """Pairs a GPU's graph with ONNX Runtime on the CPU or, if that is too old, takes its TorchScript twin."""
    on_cpu = Pairing(graph, OnnxRuntime, CPU)
    same_integers = bundle.find_graph(TORCHSCRIPT_INT8_FOR_GPU)
    if on_cpu.is_installed or same_integers is None:
        return on_cpu
    log.warning("This ONNX Runtime cannot run %s, so the gate measures %s.", graph.name, same_integers.name)
    return Pairing(same_integers, TorchScriptRuntime, CPU)


def _pairings_on(place: Device, graphs: Sequence[GraphFile]) -> list[Pairing]:
    """Pairs graphs with the runtimes that take them on a device, the best runtime first."""
    pairings = []
    for runtime in BEST_FIRST[place.kind]:
        for kind in runtime.takes[place.kind]:
            pairings += [Pairing(graph, runtime, place) for graph in graphs if graph.kind == kind]
    return pairings


def _first_that_works(bundle: Bundle, pairings: Sequence[Pairing]) -> Runtime:
    reasons = []
    for graph, runtime, device in pairings:
        try:
            return open_checked(runtime, bundle, graph, device)
        except (UnavailableError, GateError) as error:
            reasons.append(str(error))
    raise UnavailableError(f"Accuracy cannot be measured here. {' '.join(reasons)}")
