"""Chooses a runtime, a device and a graph. Only `auto` moves on after a failure, and it says so."""

import logging
from collections.abc import Iterator
from typing import get_args

from deploykit.common.bundle.graphs import CPU_KINDS, MADE_FOR_A_GPU, ONNX_INT8_WITH_BFLOAT16, GraphFile, GraphKind
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.precision import Precision
from deploykit.common.host import machine
from deploykit.common.host.libraries import claim
from deploykit.common.host.machine import CPU, Device, has_bfloat16
from deploykit.errors import GateError, UnavailableError, UsageError, did_you_mean, explaining
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.fastest import fastest_graph
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.openvino import OpenVinoRuntime
from deploykit.runtime.engines.self_check import self_check
from deploykit.runtime.engines.tensorrt import TensorRtRtxRuntime, TensorRtRuntime
from deploykit.runtime.engines.torch import TorchRuntime
from deploykit.runtime.engines.torch_tensorrt import TorchTensorRtRuntime
from deploykit.runtime.engines.torchscript import TorchScriptRuntime
from deploykit.runtime.engines.tuning import Tuning, tuned
from deploykit.spelling import flag

log = logging.getLogger(__name__)

BEST_FIRST: dict[str, tuple[type[Runtime], ...]] = {
    "cuda": (TensorRtRuntime, TensorRtRtxRuntime, TorchTensorRtRuntime, TorchRuntime, OnnxRuntime, TorchScriptRuntime),
    "cpu": (OpenVinoRuntime, OnnxRuntime, TorchRuntime, TorchScriptRuntime),
}
"""For each kind of device, its runtimes in the order that `auto` tries them at the same precision."""

RUNTIMES = {runtime.name: runtime for runtimes in BEST_FIRST.values() for runtime in runtimes}

_FASTEST_FIRST: tuple[Precision, ...] = ("int8", "bfloat16", "float16", "float32")


def open_runtime(bundle: Bundle, name: str = "auto", device: str = "auto", precision: str = "auto") -> Runtime:
    """Opens a self-checked engine for the last variant of the bundle, which is the one that always answers."""
    wanted = Device.parse(device)
    if name == "auto":
        engine = _open_best(bundle, wanted, precision)
    else:
        runtime = runtime_named(name)
        engine = _open_in(precision, runtime, bundle, device_for(runtime, wanted))
    if bundle.has_failed:
        log.warning("The stored verdict on this bundle is failed; %s answers.", engine.precision)
    elif precision == "auto":
        _warn_if_slower_than_exported(bundle, engine)
    elif not bundle.manifest.offers(engine.graph.kind):
        log.warning("The export has not shown that %s keeps the accuracy; `deploykit eval` measures it.", precision)
    return engine


def open_checked(runtime: type[Runtime], bundle: Bundle, graph: GraphFile, device: Device) -> Runtime:
    """Loads a graph with the stored tuning. Raises GateError if the engine fails its self-check."""
    engine = load_tuned(runtime, bundle, graph, device)
    self_check(bundle, engine)
    return engine


def load_tuned(runtime: type[Runtime], bundle: Bundle, graph: GraphFile, device: Device) -> Runtime:
    """Loads a graph with the settings that `bench --tune` stored for this bundle, if there are any."""
    with explaining(f"{runtime.name} cannot run on {device}"):
        tuning = tuned(bundle, device).get(runtime.name)
    return load(runtime, graph, device, tuning)


def load(runtime: type[Runtime], graph: GraphFile, device: Device, tuning: Tuning | None = None) -> Runtime:
    """Loads a graph without checking its answers. Whatever the library raises becomes an UnavailableError."""
    with explaining(f"{runtime.name} cannot run on {device}"):
        if not runtime.survives_fork:
            claim(runtime.name)
        runtime.require_for(graph.kind, device)
        return runtime(graph, device, tuning)


def runtime_named(name: str) -> type[Runtime]:
    if name not in RUNTIMES:
        raise UsageError(f"Unknown runtime {name!r}{did_you_mean(name, RUNTIMES)}: use auto, {', '.join(RUNTIMES)}.")
    return RUNTIMES[name]


def devices(wanted: Device) -> list[Device]:
    """Lists the devices to try, best first."""
    if wanted.kind != "auto":
        return [wanted]
    if machine.cuda().gpus:
        return [Device("cuda"), CPU]
    return [CPU]


def device_for(runtime: type[Runtime], wanted: Device) -> Device:
    """Chooses the one device of a named runtime: a GPU if there is one and it can use it."""
    for device in devices(wanted):
        if device.kind in runtime.takes:
            return device
    if wanted.kind != "auto":
        raise UnavailableError(
            f"{runtime.name} does not run on {wanted}; choose another {flag('runtime')} or {flag('device')}."
        )
    return Device("cuda")  # so that loading says why there is no GPU


def graphs_for(runtime: type[Runtime], bundle: Bundle, device: Device, precision: str = "auto") -> list[GraphFile]:
    """Lists the last variant's graphs that the runtime takes on this device, best first.

    A precision that is named may also be one that the export has not found to keep the accuracy.
    """
    found = [graph for kind in runtime.takes.get(device.kind, ()) if (graph := bundle.find_graph(kind))]
    wanted = [graph for graph in found if precision in ("auto", graph.precision, graph.kind.label)]
    offered = [graph for graph in wanted if bundle.manifest.offers(graph.kind)]
    if bundle.has_failed and precision == "auto":
        return [graph for graph in offered if graph.precision == "float32"]
    return offered if offered or precision == "auto" else wanted[:1]


def graph_for(runtime: type[Runtime], bundle: Bundle, device: Device, precision: str) -> GraphFile:
    """Chooses the best graph of the last variant that the runtime takes in this precision."""
    known = ("auto", *get_args(Precision), ONNX_INT8_WITH_BFLOAT16.label)
    if precision not in known:
        raise UsageError(f"Unknown precision {precision!r}: use {', '.join(known)}.")
    if graphs := graphs_for(runtime, bundle, device, precision):
        return _fastest_on_a_cpu(runtime, bundle, graphs) if device == CPU else graphs[0]
    offered = " or ".join(dict.fromkeys(graph.precision for graph in graphs_for(runtime, bundle, device)))
    if not offered:
        if (packed := bundle.manifest.packed) and packed.target == "gpu" and device == CPU:
            raise UnavailableError(f"{bundle.folder} was packed for a GPU; on a CPU, use the whole bundle.")
        needs_program = all(kind.format == "program" for kind in runtime.takes[device.kind])
        remedy = f"export it with {flag('target', 'gpu')}" if needs_program else f"choose another {flag('runtime')}"
        raise UnavailableError(f"{bundle.folder} holds no graph for {runtime.name}; {remedy}.")
    raise UnavailableError(
        f"{runtime.name} on {device} runs this bundle in {offered}, not in {precision}; "
        f"choose another {flag('runtime')}, {flag('device')} or {flag('precision')}."
    )


def listed_cpu_graphs(bundle: Bundle) -> list[GraphFile]:
    """Returns a graph for each precision that the manifest lists and this CPU can run, in the manifest's order."""
    kinds = [kind for label in bundle.manifest.precisions_for("cpu") for kind in CPU_KINDS if kind.label == label]
    return [graph for kind in kinds if _cpu_runs(kind) and (graph := bundle.find_graph(kind))]


def _cpu_runs(kind: GraphKind) -> bool:
    return has_bfloat16() or not kind.in_bfloat16


def _fastest_on_a_cpu(runtime: type[Runtime], bundle: Bundle, graphs: list[GraphFile]) -> GraphFile:
    """Chooses the fastest of the ONNX graphs that the manifest lists. A runtime of PyTorch's only imitates int8."""
    if listed := [graph for graph in listed_cpu_graphs(bundle) if graph in graphs]:
        return fastest_graph(bundle, runtime.name, listed, lambda graph: load_tuned(runtime, bundle, graph, CPU))
    return next((graph for graph in graphs if _cpu_runs(graph.kind)), graphs[0])


def _open_in(precision: str, runtime: type[Runtime], bundle: Bundle, device: Device) -> Runtime:
    """Opens the best graph, or else another file of its precision, since a program may be of another torch's."""
    best = graph_for(runtime, bundle, device, precision)
    others = [graph for graph in graphs_for(runtime, bundle, device, best.precision) if graph.file != best.file]
    try:
        return open_checked(runtime, bundle, best, device)
    except UnavailableError as error:
        if not others:
            raise
        engine = open_checked(runtime, bundle, others[0], device)
        log.warning("%s So it runs the %s graph.", error, others[0].name)
        return engine


def _open_best(bundle: Bundle, wanted: Device, precision: str) -> Runtime:
    if wanted.kind == "cuda":
        with explaining(f"Nothing can run on {wanted}"):
            machine.require_gpu(wanted)
    reasons: list[str] = []
    for runtime, device in _candidates(bundle, wanted):
        try:
            engine = _open_in(precision, runtime, bundle, device)
        except (UnavailableError, GateError) as error:
            reasons.append(str(error))
            continue
        for reason in reasons:
            log.warning("Passed over: %s", reason)
        return engine
    raise UnavailableError(f"No runtime can run {bundle.folder} here. {' '.join(dict.fromkeys(reasons))}")


def _candidates(bundle: Bundle, wanted: Device) -> Iterator[tuple[type[Runtime], Device]]:
    """Yields what `auto` tries, in order: by device, then by precision, then by tuned or usual speed."""
    for device in devices(wanted):
        by_speed = dict.fromkeys([*tuned(bundle, device), *(runtime.name for runtime in BEST_FIRST[device.kind])])
        runtimes = [RUNTIMES[name] for name in by_speed if name in RUNTIMES and device.kind in RUNTIMES[name].takes]
        for precision in (*_FASTEST_FIRST, None):  # a runtime without a graph only adds its reason to the error
            for runtime in runtimes:
                if precision == next((graph.precision for graph in graphs_for(runtime, bundle, device)), None):
                    yield runtime, device


def _warn_if_slower_than_exported(bundle: Bundle, engine: Runtime) -> None:
    exported = bundle.first_graph(MADE_FOR_A_GPU)
    if engine.device == CPU and "cpu" in bundle.manifest.precisions:
        exported = bundle.first_graph(CPU_KINDS)
    was_chosen = engine.device == CPU and engine.graph.kind.label in bundle.manifest.precisions_for("cpu")
    if exported and engine.precision != exported.precision and not was_chosen:
        log.warning(
            "%s on %s has no %s, so %s answers.", engine.name, engine.device, exported.precision, engine.precision
        )
