"""Which graph of a bundle is checked on which engine, and which of them the accuracy gate measures."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from deploykit.bundle.manifest import GraphName, Manifest
from deploykit.bundle.reader import Bundle
from deploykit.errors import GateError, UnavailableError
from deploykit.host.machine import CPU, Device
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.registry import RUNTIMES, devices, load
from deploykit.runtimes.self_check import self_check

log = logging.getLogger(__name__)


class Pairing(NamedTuple):
    graph: GraphName
    runtime: type[Runtime]
    device: Device

    @property
    def engine(self) -> str:
        return self.runtime.name + ("" if self.device == CPU else f" ({self.device})")

    @property
    def is_installed(self) -> bool:
        try:
            self.runtime.require(self.device)
        except UnavailableError:
            return False
        return True


_GPU_GRAPH_ON_A_CPU = Pairing("gpu", RUNTIMES["onnxruntime"], CPU)


def all_pairings(manifest: Manifest, device: Device, with_torch: bool) -> list[Pairing]:
    """Every graph with every runtime that takes it here: float first, so that the earliest fault is the first row."""
    found = [
        pairing
        for place in dict.fromkeys([CPU, *devices(device)])
        for pairing in _pairings_on(manifest, place)
        if with_torch or not pairing.runtime.needs_torch
    ]
    if "gpu" in manifest.graphs:  # so that it is checked where there is no GPU
        found.append(_GPU_GRAPH_ON_A_CPU)
    return sorted(
        found, key=lambda pairing: (manifest.graphs[pairing.graph].precision != "float32", pairing.graph == "gpu")
    )


def gated_graph(manifest: Manifest) -> GraphName:
    """The target's graph. A float16 bundle has only the GPU's, and a float32 bundle has neither."""
    if manifest.quantization.target in manifest.graphs:
        return manifest.quantization.target
    return "gpu" if "gpu" in manifest.graphs else "float"


def target_gpu_pairing(manifest: Manifest, device: Device) -> Pairing | None:
    """The best GPU runtime that is installed and takes the gated graph, if that graph is meant for a GPU."""
    graph, place = gated_graph(manifest), devices(device)[0]
    if place.kind != "cuda" or "gpu" not in (graph, manifest.quantization.target):
        return None
    fitting = (each for each in _pairings_on(manifest, place) if each.graph == graph and each.is_installed)
    return next(fitting, None)


def open_gated_engine(bundle: Bundle, device: Device) -> Runtime:
    """An engine for the gated graph in its own precision. Where no GPU runtime takes the GPU's graph, a CPU's does."""
    manifest, graph = bundle.manifest, gated_graph(bundle.manifest)
    if on_gpu := target_gpu_pairing(manifest, device):
        return _first_that_works(bundle, [on_gpu])
    if graph == "gpu":
        precision = manifest.graphs[graph].precision
        log.info("No GPU runtime here takes the %s graph, so it is measured on the CPU, which is slow.", precision)
        return _first_that_works(bundle, [_GPU_GRAPH_ON_A_CPU])
    return _first_that_works(bundle, [each for each in _pairings_on(manifest, CPU) if each.graph == graph])


def open_reference_engine(bundle: Bundle, device: Device) -> Runtime:
    """The float graph, on this device if that takes no slow build, and otherwise on the CPU."""
    pairings = (each for place in dict.fromkeys([device, CPU]) for each in _pairings_on(bundle.manifest, place))
    return _first_that_works(
        bundle, [each for each in pairings if each.graph == "float" and not each.runtime.builds_slowly]
    )


def _pairings_on(manifest: Manifest, place: Device) -> Iterator[Pairing]:
    """The best runtime first."""
    for runtime in RUNTIMES.values():
        for graph in runtime.graphs.get(place.kind, ()):
            if graph in manifest.graphs and (place.kind, manifest.graphs[graph].precision) not in runtime.lacks:
                yield Pairing(graph, runtime, place)


def _first_that_works(bundle: Bundle, pairings: list[Pairing]) -> Runtime:
    reasons = []
    for graph, runtime, device in pairings:
        try:
            engine = load(runtime, bundle, graph, device)
            self_check(bundle, engine)
        except (UnavailableError, GateError) as error:
            reasons.append(str(error))
        else:
            return engine
    raise UnavailableError(f"Accuracy cannot be measured here. {' '.join(reasons)}")
