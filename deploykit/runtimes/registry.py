"""Chooses a runtime, a device and a graph. Only `auto` moves on after a failure, and it says so."""

import logging
from typing import get_args

from deploykit.bundle.manifest import GraphName
from deploykit.bundle.reader import Bundle
from deploykit.core.precision import Precision
from deploykit.errors import GateError, UnavailableError, UsageError, did_you_mean, explaining
from deploykit.host import machine
from deploykit.host.forks import claim
from deploykit.host.machine import CPU, Device
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.onnxruntime import OnnxRuntime
from deploykit.runtimes.openvino import OpenVinoRuntime
from deploykit.runtimes.self_check import self_check
from deploykit.runtimes.tensorrt import TensorRtRtxRuntime, TensorRtRuntime
from deploykit.runtimes.torch_tensorrt import TorchTensorRtRuntime
from deploykit.runtimes.torchscript import TorchScriptRuntime
from deploykit.runtimes.tuning import Tuning, tuned

log = logging.getLogger(__name__)

_BEST_FIRST: tuple[type[Runtime], ...] = (
    TensorRtRuntime,
    TensorRtRtxRuntime,
    OpenVinoRuntime,
    OnnxRuntime,
    TorchTensorRtRuntime,
    TorchScriptRuntime,
)
RUNTIMES = {runtime.name: runtime for runtime in _BEST_FIRST}


def open_runtime(bundle: Bundle, name: str = "auto", device: str = "auto", precision: str = "auto") -> Runtime:
    wanted = Device.parse(device)
    if name != "auto":
        runtime = runtime_named(name)
        return _open(runtime, bundle, device_for(runtime, wanted), precision)
    if wanted.kind == "cuda":
        with explaining(f"Nothing can run on {wanted}"):
            machine.require_gpu(wanted)
    reasons: list[str] = []
    for place in devices(wanted):
        fastest = [name for name in tuned(bundle, place) if name in RUNTIMES]
        for runtime in map(RUNTIMES.__getitem__, dict.fromkeys([*fastest, *RUNTIMES])):
            if place.kind not in runtime.graphs:
                continue
            try:
                opened = _open(runtime, bundle, place, precision)
            except (UnavailableError, GateError) as error:
                reasons.append(str(error))
                continue
            for reason in reasons:
                log.warning("Passed over: %s", reason)
            return opened
    raise UnavailableError(f"No runtime can run {bundle.folder} here. {' '.join(reasons)}")


def runtime_named(name: str) -> type[Runtime]:
    if name not in RUNTIMES:
        raise UsageError(f"Unknown runtime {name!r}{did_you_mean(name, RUNTIMES)}: use auto, {', '.join(RUNTIMES)}.")
    return RUNTIMES[name]


def devices(wanted: Device) -> list[Device]:
    if wanted.kind != "auto":
        return [wanted]
    return [Device("cuda"), CPU] if machine.cuda().gpus else [CPU]


def device_for(runtime: type[Runtime], wanted: Device) -> Device:
    """A named runtime gets one device: a GPU if there is one and it can use it."""
    fitting = [device for device in devices(wanted) if device.kind in runtime.graphs]
    if not fitting and wanted.kind != "auto":
        raise UnavailableError(f"{runtime.name} does not run on {wanted}; choose another --runtime or --device.")
    return fitting[0] if fitting else Device("cuda")


def graph_for(runtime: type[Runtime], bundle: Bundle, device: Device, precision: str) -> GraphName:
    if precision not in ("auto", *get_args(Precision)):
        raise UsageError(f"Unknown precision {precision!r}: use auto, {', '.join(get_args(Precision))}.")
    graphs = bundle.manifest.graphs
    held = [name for name in runtime.graphs[device.kind] if name in graphs]
    usable = [name for name in held if (device.kind, graphs[name].precision) not in runtime.lacks]
    if not usable:
        remedy = (
            "export it with --target gpu" if "program" in runtime.graphs[device.kind] else "choose another --runtime"
        )
        raise UnavailableError(f"{bundle.folder} holds no graph for {runtime.name}; {remedy}.")
    for name in usable:
        if precision in ("auto", graphs[name].precision):
            return name
    offered = " or ".join(graphs[name].precision for name in usable)
    raise UnavailableError(
        f"{runtime.name} on {device} runs this bundle in {offered}, not in {precision}; "
        "choose another --runtime, --device or --precision."
    )


def load(
    runtime: type[Runtime], bundle: Bundle, graph: GraphName, device: Device, tuning: Tuning | None = None
) -> Runtime:
    """Without the self-check, and with the stored tuning unless one is given."""
    with explaining(f"{runtime.name} cannot run on {device}"):
        if not runtime.survives_fork:
            claim(runtime.name)
        runtime.require(device)
        return runtime(bundle, graph, device, tuning or tuned(bundle, device).get(runtime.name))


def _open(runtime: type[Runtime], bundle: Bundle, device: Device, precision: str) -> Runtime:
    graph = graph_for(runtime, bundle, device, precision)
    opened = load(runtime, bundle, graph, device)
    self_check(bundle, opened)
    fastest = bundle.manifest.graphs.get("gpu")
    if precision == "auto" and fastest and opened.precision != fastest.precision:
        log.warning("%s on %s has no %s, so %s answers.", runtime.name, device, fastest.precision, opened.precision)
    return opened
