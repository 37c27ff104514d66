"""The stage table's rows for the simulations and the engines."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from deploykit.bundle.manifest import Check, GraphName, Manifest
from deploykit.bundle.parity import Stage, agreement, relative_error, replay
from deploykit.bundle.probes import Probes
from deploykit.bundle.reader import Bundle
from deploykit.errors import UnavailableError
from deploykit.machine import CPU, Device
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.registry import RUNTIMES, devices, load
from deploykit.runtimes.self_check import remember

_LARGE_NOISE = 0.5


class Pairing(NamedTuple):
    graph: GraphName
    runtime: type[Runtime]
    device: Device

    @property
    def engine(self) -> str:
        return self.runtime.name + ("" if self.device == CPU else f" ({self.device})")


def pairings(manifest: Manifest, device: Device, with_torch: bool) -> list[Pairing]:
    """Every graph with every runtime that takes it here: float first, so that the earliest fault is the first row."""
    found = [
        Pairing(graph, runtime, place)
        for place in dict.fromkeys([CPU, *devices(device)])
        for runtime in RUNTIMES.values()
        for graph in runtime.graphs.get(place.kind, ())
        if graph in manifest.graphs and (place.kind, manifest.graphs[graph].precision) not in runtime.lacks
        if with_torch or not runtime.needs_torch
    ]
    if "gpu" in manifest.graphs:  # so that it is checked where there is no GPU
        found.append(Pairing("gpu", RUNTIMES["onnxruntime"], CPU))
    return sorted(
        found, key=lambda pairing: (manifest.graphs[pairing.graph].precision != "float32", pairing.graph == "gpu")
    )


def check_engines(
    bundle: Bundle, chosen: Sequence[Pairing], sets: Sequence[Probes], on_files: bool = False
) -> Iterator[Check]:
    """A runtime that is not installed is skipped. A graph that a CPU engine cannot load fails."""
    for pairing in chosen:
        graph, runtime, device = pairing
        precision = bundle.manifest.graphs[graph].precision
        stage = Stage.of_engine(graph, precision, pairing.engine, on_files)
        try:
            runtime.require(device)
        except UnavailableError as error:
            yield stage.judged("skipped", str(error))
            continue
        try:
            engine = load(runtime, bundle, graph, device)
        except UnavailableError as error:
            # On a GPU it is more often the driver or the memory, and `auto` passes over such a runtime.
            yield stage.judged("fail" if device == CPU else "skipped", str(error).rstrip("."))
            continue
        check = replay(sets, graph, precision, device, engine.run, stage)
        if not on_files and (len(sets) == 1 or check.verdict == "pass"):
            remember(bundle, engine, check)
        yield check


def check_simulations(sets: Sequence[Probes]) -> Iterator[Check]:
    """Quantization is meant to change the logits a little, so these rows have no limit; the accuracy gate judges."""
    probes = sets[-1]
    for target in ("cpu", "gpu"):
        if target in probes.logits:
            ours, theirs = probes.logits[target], probes.logits["float"]
            stage = Stage("simulation", f"float -> simulation for the {target.upper()}")
            error, share = relative_error(ours, theirs), agreement([ours], [theirs])
            if error == float("inf"):
                yield stage.judged("fail", "its output is not finite", top1_agreement=share)
            else:
                note = "quantization changes the logits a lot" if error > _LARGE_NOISE else ""
                yield stage.judged("warn" if note else "pass", note, error=error, top1_agreement=share)
