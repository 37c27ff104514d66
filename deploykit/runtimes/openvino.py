"""OpenVINO on the CPU."""

import io
import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.graphs import ONNX_FLOAT32, ONNX_INT8_FOR_CPU, GraphFile
from deploykit.core.device_pixels import InputBatch
from deploykit.errors import UnavailableError
from deploykit.host.libraries import import_openvino, openvino_core
from deploykit.host.machine import Device, hardware
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.engine_cache import EngineKey, SerializedEngine, cached_engine
from deploykit.runtimes.tuning import Tuning

# The bindings build static tables on first use, and release the GIL while they do. A second thread that arrives then
# waits for the table while it holds the GIL, and both hang for good. So each engine's first call is made alone.
_first_call = threading.Lock()


def _read_model(core: Any, path: Path) -> Any:
    try:
        return core.read_model(path)
    except Exception as error:  # its report runs over many lines, with the operators at the end
        if operators := re.findall(
            r"(?:No conversion rule found for operations|Conversion is failed for): (.*)", str(error)
        ):
            raise UnavailableError(
                f"it cannot convert these operators of {path.name}: {', '.join(operators)}"
            ) from error
        raise


class OpenVinoRuntime(Runtime):
    """A static batch is faster than a dynamic one, so a call is cut into pieces that the streams run side by side."""

    name = "openvino"
    takes = {"cpu": (ONNX_INT8_FOR_CPU, ONNX_FLOAT32)}  # noqa: RUF012
    install = "pip install openvino"

    @classmethod
    def require(cls, device: Device) -> None:
        import_openvino()

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        super().__init__(graph, device, tuning)
        with ThreadPoolExecutor(1) as pool:  # the graph's hash is checked while the cached engine loads
            checked = pool.submit(graph.file.checked_path)
            self._load(checked)
            checked.result()
        self._idle: SimpleQueue[Any] = SimpleQueue()
        with _first_call:
            self._infer(np.zeros((1, *self.graph.input.shape), self.graph.input.dtype))

    def _load(self, path: Future[Path]) -> None:
        self.version, core = import_openvino().__version__, openvino_core()
        settings = {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "NUM_STREAMS": str(self.tuning.streams),
            "INFERENCE_NUM_THREADS": self.tuning.threads,
            "ENABLE_CPU_PINNING": False,  # the decoding threads share these cores
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the CPU has it
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",  # or it quantizes activations that the graph leaves in float
        }
        self.compiled: Any = None

        def build() -> SerializedEngine:
            model = _read_model(core, path.result())
            model.reshape([self.batch_size, *self.graph.input.shape])
            self.compiled = core.compile_model(model, "CPU", settings)
            self.compiled.export_model(plan := io.BytesIO())
            return SerializedEngine(plan.getvalue(), {})

        place = f"{hardware(self.device)}, {self.tuning.threads} threads in {self.tuning.streams} streams"
        self.key = EngineKey(self.graph.file.sha256, self.batch_size, self.name, self.version, place)
        engine = cached_engine(self.key, build, quick=True)
        if self.compiled is None:
            try:
                self.compiled = core.import_model(engine.plan, "CPU", settings)
            except RuntimeError:
                cached_engine(self.key, build, rejected=engine, quick=True)
                self.compiled = self.compiled or core.import_model(cached_engine(self.key, build).plan, "CPU", settings)

    def _infer(self, batch: InputBatch) -> list[NDArray[Any]]:
        assert isinstance(batch, np.ndarray)
        starts = range(0, len(batch), self.batch_size)
        requests = [self._start(batch[at : at + self.batch_size]) for at in starts]
        for request in requests:
            request.wait()
        outputs = [  # copies, since the requests are used again
            np.concatenate([request.get_output_tensor(index).data for request in requests])[: len(batch)]
            for index in range(len(self.graph.outputs))
        ]
        for request in requests:
            self._idle.put(request)
        return outputs

    def _start(self, piece: NDArray[Any]) -> Any:
        try:
            request = self._idle.get_nowait()
        except Empty:
            request = self.compiled.create_infer_request()
        buffer = request.get_input_tensor().data
        buffer[: len(piece)] = piece
        buffer[len(piece) :] = 0
        request.start_async()
        return request
