"""OpenVINO on the CPU."""

import io
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.graphs import ONNX_FASTEST_FIRST, GraphFile
from deploykit.core.device_pixels import InputBatch
from deploykit.errors import BundleError, UnavailableError
from deploykit.host.libraries import import_openvino, openvino_core
from deploykit.host.machine import Device, hardware
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.engine_cache import EngineKey, SerializedEngine, cached_engine
from deploykit.runtimes.tuning import Tuning

log = logging.getLogger(__name__)

_LEAST_FILLED = 0.75  # a batch with fewer inputs runs sooner one by one than padded
_UNCONVERTED_OPERATORS = re.compile(r"(?:No conversion rule found for operations|Conversion is failed for): (.*)")

# The bindings build static tables on first use, and release the GIL while they do. A second thread that arrives then
# waits for the table while it holds the GIL, and both hang for good. So each engine's first call is made alone.
_first_call = threading.Lock()


def _read_model(core: Any, path: Path) -> Any:
    try:
        return core.read_model(path)
    except Exception as error:  # its report runs over many lines, with the operators at the end
        operators = ", ".join(_UNCONVERTED_OPERATORS.findall(str(error)))
        if operators:
            raise UnavailableError(f"it cannot convert these operators of {path.name}: {operators}") from error
        raise


class _StaticModel:
    """A graph that is compiled for one batch size, with the requests that run it."""

    def __init__(self, compiled: Any, batch_size: int) -> None:
        self.compiled = compiled
        self.batch_size = batch_size
        self._idle: SimpleQueue[Any] = SimpleQueue()

    def start(self, piece: NDArray[Any]) -> Any:
        try:
            request = self._idle.get_nowait()
        except Empty:
            request = self.compiled.create_infer_request()
        buffer = request.get_input_tensor().data
        buffer[: len(piece)] = piece
        buffer[len(piece) :] = 0
        request.start_async()
        return request

    def finish(self, request: Any, rows: int) -> list[NDArray[Any]]:
        request.wait()
        outputs = [tensor.data[:rows].copy() for tensor in request.output_tensors]  # the request is used again
        self._idle.put(request)
        return outputs


class OpenVinoRuntime(Runtime):
    """A static batch is faster than a dynamic one, so a call is cut into pieces that the streams run side by side.

    The graph is compiled twice: for one input as it opens, and for whole batches when the first one comes. So a lone
    input pays for no padding, and a process that answers only one starts no later.
    """

    name = "openvino"
    takes = {"cpu": ONNX_FASTEST_FIRST["cpu"]}  # noqa: RUF012
    install = "pip install openvino"
    pixels_per_cpu_call = 4 * 224 * 224

    @classmethod
    def require(cls, device: Device) -> None:
        import_openvino()

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        super().__init__(graph, device, tuning)
        self.version = import_openvino().__version__
        self.key = self._key_for(1)
        with ThreadPoolExecutor(1) as pool:  # the graph's hash is checked while the cached engine loads
            checked = pool.submit(graph.file.checked_path)
            self._for_one = self._load(1, checked.result)
            checked.result()
        self.compiled = self._for_one.compiled
        self._for_batches = self._for_one if self.batch_size == 1 else None
        self._loading = threading.Lock()
        with _first_call:
            self._infer(np.zeros((1, *self.graph.input.shape), self.graph.input.dtype))

    def compile_all(self) -> list[EngineKey]:
        """Compiles for whole batches now, and returns the cache's key for each batch size."""
        sizes = {1, self._model_for_batches().batch_size}
        return [self._key_for(size) for size in sorted(sizes)]

    def _infer(self, batch: InputBatch) -> list[NDArray[Any]]:
        assert isinstance(batch, np.ndarray)
        running = []
        while len(batch):
            is_nearly_whole = len(batch) >= _LEAST_FILLED * self.batch_size
            model = self._model_for_batches() if is_nearly_whole else self._for_one
            piece, batch = batch[: model.batch_size], batch[model.batch_size :]
            running.append((model, model.start(piece), len(piece)))
        pieces = [model.finish(request, rows) for model, request, rows in running]
        return [np.concatenate(of_one_output) for of_one_output in zip(*pieces, strict=True)]

    def _model_for_batches(self) -> _StaticModel:
        with self._loading:
            if self._for_batches is None:
                try:
                    self._for_batches = self._load(self.batch_size, self.graph.file.checked_path)
                except (OSError, BundleError) as error:  # the bundle may have been replaced since it was opened
                    log.warning("OpenVINO goes on with one input at a time, which is slower: %s", error)
                    self._for_batches = self._for_one
            return self._for_batches

    def _key_for(self, batch_size: int) -> EngineKey:
        place = f"{hardware(self.device)}, {self.tuning.threads} threads in {self.tuning.streams} streams"
        return EngineKey(self.graph.file.sha256, batch_size, self.name, self.version, place)

    def _load(self, batch_size: int, path: Callable[[], Path]) -> _StaticModel:
        """Takes the compiled graph from the cache, or else compiles the file at `path()` into it."""
        core, key = openvino_core(), self._key_for(batch_size)
        settings = {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "NUM_STREAMS": str(self.tuning.streams),
            "INFERENCE_NUM_THREADS": self.tuning.threads,
            "ENABLE_CPU_PINNING": False,  # the decoding threads share these cores
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the CPU has it
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",  # or it quantizes activations that the graph leaves in float
        }
        compiled: Any = None

        def build() -> SerializedEngine:
            nonlocal compiled
            model = _read_model(core, path())
            model.reshape([batch_size, *self.graph.input.shape])
            compiled = core.compile_model(model, "CPU", settings)
            compiled.export_model(plan := io.BytesIO())
            return SerializedEngine(plan.getvalue(), {})

        engine = cached_engine(key, build, quick=True)
        if compiled is None:
            try:
                compiled = core.import_model(engine.plan, "CPU", settings)
            except RuntimeError:
                engine = cached_engine(key, build, rejected=engine, quick=True)
                compiled = compiled or core.import_model(engine.plan, "CPU", settings)
        return _StaticModel(compiled, batch_size)
