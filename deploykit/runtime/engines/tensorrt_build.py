"""Builds an engine from ONNX. `trt` is the `tensorrt` or the `tensorrt_rtx` module: their builders are alike."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from deploykit.common.core.inputs import INPUT_NAME, InputSpec
from deploykit.common.host.progress import meter
from deploykit.common.host.scratch import write_atomically
from deploykit.errors import UnavailableError
from deploykit.runtime.engines.engine_cache import SerializedEngine

log = logging.getLogger(__name__)

_PROGRESS_STEPS = 100
_FEW_INPUTS = 4
_one_build = threading.Lock()  # the logger, and so its list of errors, is shared


@cache
def logger_for(trt: Any) -> Any:
    """Returns the one logger, since TensorRT keeps the first that it is given for the life of the process."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                self.errors = [*self.errors[:9], message.strip()]
            elif severity == trt.ILogger.WARNING:
                log.warning("TensorRT: %s", message.strip())

    return Logger()


@cache
def loader_for(trt: Any) -> Any:
    """Returns the one `trt.Runtime`, which must outlive every engine that it loads."""
    return trt.Runtime(logger_for(trt))


def profiles(spec: InputSpec) -> list[list[tuple[int, ...]]]:
    """Lists the smallest, the tuned and the largest input of each profile. A lone input wants kernels of its own."""
    batches = [(1, spec.max_batch, spec.max_batch)]
    if spec.max_batch > _FEW_INPUTS:
        batches.append((1, 1, _FEW_INPUTS))
    return [[(rows, *spec.shape) for rows in each] for each in batches]


def build_engine(trt: Any, graph: Path, spec: InputSpec, timing_cache: Path | None) -> SerializedEngine:
    """Builds an engine in the precision of the graph's types, for batches from 1 to `max_batch`."""
    with _one_build, meter("Building the engine", _PROGRESS_STEPS) as advance:
        logger = logger_for(trt)
        logger.errors = []
        builder = trt.Builder(logger)
        flag = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)  # gone where it is the only mode
        network = builder.create_network(0 if flag is None else 1 << int(flag))
        parser = trt.OnnxParser(network, logger)  # owns the weights, so it must outlive the build
        if not parser.parse(graph.read_bytes()):
            raise UnavailableError(f"it cannot read {graph.name}{_parser_problem(parser)}")

        config = builder.create_builder_config()
        for shapes in profiles(spec):
            profile = builder.create_optimization_profile()
            profile.set_shape(INPUT_NAME, *shapes)
            config.add_optimization_profile(profile)
        config.progress_monitor = monitor = _monitor(trt, advance)
        timings = _use_timing_cache(config, timing_cache) if timing_cache else None

        plan = builder.build_serialized_network(network, config)
        del monitor
        if plan is None:
            raise UnavailableError(f"it cannot build {graph.name}: {''.join(logger.errors[:1]) or 'no cause given'}")
        if timing_cache and timings is not None:
            with suppress(OSError):  # a cache that is full or read-only must not cost the finished engine
                write_atomically(timing_cache, bytes(timings.serialize()))
        return SerializedEngine(bytes(plan), layers_by_precision(trt, network))


def _parser_problem(parser: Any) -> str:
    if not parser.num_errors:
        return ""
    error = parser.get_error(0)
    node = f" at the node {error.node_name()!r} ({error.node_operator()})" if error.node() >= 0 else ""
    return f"{node}: {' '.join(error.desc().split())}"


def _use_timing_cache(config: Any, path: Path) -> Any:
    """Reuses the kernel timings of earlier builds on this GPU."""
    for stored in (path.read_bytes() if path.is_file() else b"", b""):
        timings = config.create_timing_cache(stored)
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
        log.warning("The timing cache %s cannot be used, so kernels are timed again.", path)
    return None


def _monitor(trt: Any, advance: Callable[[int], None]) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Follows the outermost phase."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}
            self.shown = 0

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if not parent_phase:
                self.steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in self.steps:
                reached = max(self.shown, _PROGRESS_STEPS * (step + 1) // max(1, self.steps[phase_name]))
                advance(reached - self.shown)
                self.shown = reached
            return True

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    return Monitor()


def layers_by_precision(trt: Any, network: Any) -> dict[str, int]:
    """Counts the layers: as int8 if both operands come from a dequantizer, and otherwise by their output's type."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    dequantized = set()
    counts: Counter[str] = Counter()
    for layer in layers:
        operands = [tensor.name for i in range(min(2, layer.num_inputs)) if (tensor := layer.get_input(i)) is not None]
        reshapes_dequantized = layer.type == trt.LayerType.SHUFFLE and operands[0] in dequantized
        if layer.type == trt.LayerType.DEQUANTIZE or reshapes_dequantized:
            dequantized.add(layer.get_output(0).name)
        elif layer.type in (trt.LayerType.CONVOLUTION, trt.LayerType.DECONVOLUTION, trt.LayerType.MATRIX_MULTIPLY):
            plain = "float16" if layer.get_output(0).dtype == trt.DataType.HALF else "float32"
            counts["int8" if len(operands) == 2 and dequantized.issuperset(operands) else plain] += 1
    return dict(counts)
