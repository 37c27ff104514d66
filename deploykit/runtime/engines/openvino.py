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

from deploykit.common.bundle.graphs import CPU_KINDS, GraphFile, GraphKind
from deploykit.common.core.inputs import InputBatch
from deploykit.common.core.outputs import concatenated, relative_error
from deploykit.common.host.libraries import import_openvino, openvino_core
from deploykit.common.host.machine import Device, hardware, has_bfloat16
from deploykit.errors import BundleError, UnavailableError
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.engine_cache import EngineKey, SerializedEngine, cached_engine
from deploykit.runtime.engines.openvino_rewrites import join_strided_slices, split_before_gathers, transpose_last
from deploykit.runtime.engines.tuning import Tuning
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_LEAST_FILLED = 0.75  # a batch with fewer inputs runs sooner one by one than padded
_SAME_ANSWER = 1e-4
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

    def __init__(self, compiled: Any, key: EngineKey) -> None:
        self.compiled = compiled
        self.key = key
        self.batch_size = key.max_batch
        self._running: set[Any] = set()
        self._idle: SimpleQueue[Any] = SimpleQueue()

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self, piece: NDArray[Any]) -> Any:
        request = self._filled_with(piece)
        self._running.add(request)
        request.start_async()
        return request

    def run(self, piece: NDArray[Any]) -> list[NDArray[Any]]:
        """Runs on the caller's thread, which saves waking another one."""
        request = self._filled_with(piece)
        request.infer(share_outputs=True)
        return self._outputs_of(request, len(piece))

    def finish(self, request: Any, rows: int) -> list[NDArray[Any]]:
        try:
            request.wait()
        finally:
            self._running.discard(request)
        return self._outputs_of(request, rows)

    def _filled_with(self, piece: NDArray[Any]) -> Any:
        try:
            request = self._idle.get_nowait()
        except Empty:
            request = self.compiled.create_infer_request()
        buffer = request.get_input_tensor().data
        buffer[: len(piece)] = piece
        buffer[len(piece) :] = 0
        return request

    def _outputs_of(self, request: Any, rows: int) -> list[NDArray[Any]]:
        outputs = [tensor.data[:rows].copy() for tensor in request.output_tensors]  # the request is used again
        self._idle.put(request)
        return outputs


class OpenVinoRuntime(Runtime):
    """A static batch is faster than a dynamic one, so a call is cut into pieces that the streams run side by side.

    The graph is compiled twice. As it opens, it is compiled for a lone input, which gets all the cores. When the first
    whole batch or a second caller comes, it is also compiled for one batch on each core.
    """

    name = "openvino"
    takes = {"cpu": CPU_KINDS}  # noqa: RUF012
    install = "pip install openvino"
    pixels_per_cpu_call = 4 * 224 * 224

    @classmethod
    def require(cls, device: Device) -> None:
        import_openvino()

    @classmethod
    def require_for(cls, kind: GraphKind, device: Device) -> None:
        cls.require(device)
        if kind.in_bfloat16 and not has_bfloat16():
            raise UnavailableError(f"this CPU has no bfloat16; choose another {flag('precision')}")

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        super().__init__(graph, device, tuning)
        self.version = import_openvino().__version__
        with ThreadPoolExecutor(1) as pool:  # the graph's hash is checked while the cached engine loads
            checked = pool.submit(graph.file.checked_path)
            self._for_one = self._load(1, 1, checked.result)
            checked.result()
        self.compiled = self._for_one.compiled
        self._for_many = self._for_one if self.batch_size == self.lanes == 1 else None
        self._loading = threading.Lock()
        self._has_all_cores = threading.Lock()
        with _first_call:
            self._infer(np.zeros((1, *self.graph.input.shape), self.graph.input.dtype))

    def warm_up(self) -> None:
        self._model_for_many()
        super().warm_up()

    def compile_all(self) -> list[EngineKey]:
        """Compiles for whole batches now, and returns the cache's key for each compiled graph."""
        return list(dict.fromkeys([self._for_one.key, self._model_for_many().key]))

    def _infer(self, batch: InputBatch) -> list[NDArray[Any]]:
        assert isinstance(batch, np.ndarray)
        if len(batch) == 1 and self._has_all_cores.acquire(blocking=False):
            try:
                if not (self._for_many and self._for_many.is_busy):
                    return self._for_one.run(batch)
            finally:
                self._has_all_cores.release()
        running = []
        while len(batch):
            is_nearly_whole = len(batch) >= _LEAST_FILLED * self.batch_size
            model = self._model_for_many() if is_nearly_whole else self._for_one
            piece, batch = batch[: model.batch_size], batch[model.batch_size :]
            running.append((model, model.start(piece), len(piece)))
        pieces = [model.finish(request, rows) for model, request, rows in running]
        if len(pieces) == 1:
            return pieces[0]
        return [np.concatenate(of_one_output) for of_one_output in zip(*pieces, strict=True)]

    def _model_for_many(self) -> _StaticModel:
        with self._loading:
            if self._for_many is None:
                try:
                    model = self._load(self.batch_size, self.lanes, self.graph.file.checked_path)
                    if self.batch_size > 1 and not self._answers_as_for_one(model):
                        model = self._load(1, self.lanes, self.graph.file.checked_path)
                except (OSError, BundleError) as error:  # the bundle may have been replaced since it was opened
                    log.warning("OpenVINO goes on with one input at a time, which is slower: %s", error)
                    model = self._for_one
                self._for_many = model
            return self._for_many

    def _answers_as_for_one(self, model: _StaticModel) -> bool:
        """A batch may take other kernels. Where those round otherwise, an input's answer would depend on the load."""
        spec = self.graph.input
        noise = np.random.default_rng(0).integers(0, 256, (model.batch_size, *spec.pixel_shape), np.uint8)
        batch = self._checked(noise)
        assert isinstance(batch, np.ndarray)
        together = model.finish(model.start(batch), len(batch))
        alone = concatenated([self._named(self._for_one.run(row[None])) for row in batch])
        return not relative_error(self._named(together), alone) > _SAME_ANSWER

    def _load(self, batch_size: int, streams: int, path: Callable[[], Path]) -> _StaticModel:
        """Takes the compiled graph from the cache, or else compiles the file at `path()` into it."""
        core = openvino_core()
        place = f"{hardware(self.device)}, {self.tuning.threads} threads in {streams} streams"
        if self.graph.kind.in_bfloat16:
            place += ", in bfloat16"
        key = EngineKey(self.graph.file.sha256, batch_size, self.name, self.version, place)
        settings = {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "NUM_STREAMS": str(streams),
            "INFERENCE_NUM_THREADS": self.tuning.threads,
            "ENABLE_CPU_PINNING": False,  # the decoding threads share these cores
            # Its default is bfloat16 wherever the CPU has it.
            "INFERENCE_PRECISION_HINT": "bf16" if self.graph.kind.in_bfloat16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",  # or it quantizes activations that the graph leaves in float
        }
        compiled: Any = None

        def build() -> SerializedEngine:
            nonlocal compiled
            model = _read_model(core, path())
            model.reshape([batch_size, *self.graph.input.shape])
            split_before_gathers(model)
            join_strided_slices(model)
            transpose_last(model)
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
        return _StaticModel(compiled, key)
