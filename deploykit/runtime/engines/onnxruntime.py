"""ONNX Runtime, on the CPU or with its CUDA provider."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.common.bundle.graphs import (
    ONNX_FASTEST_FIRST,
    ONNX_FLOAT16,
    ONNX_FLOAT32,
    ONNX_INT8_FOR_GPU,
    GraphFile,
    GraphKind,
)
from deploykit.common.core.inputs import INPUT_NAME, DevicePixels, InputBatch, on_host
from deploykit.common.host.libraries import import_onnxruntime
from deploykit.common.host.machine import Device, require_cuda_13
from deploykit.common.host.textfiles import as_text
from deploykit.errors import UnavailableError, first_line
from deploykit.runtime.engines.base import Runtime, padded_size
from deploykit.runtime.engines.tuning import Tuning

_CUDA = "CUDAExecutionProvider"
_CUDA_INSTALL = 'pip uninstall onnxruntime; pip install --force-reinstall "onnxruntime-gpu[cuda,cudnn]"'
# An ONNX model that passes one float through: enough to learn whether a provider really starts.
_IDENTITY = bytes.fromhex(
    "08083a370a100a017812017922084964656e746974791201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a02080142040a001011"
)


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    # The CUDA provider would only imitate int8, more slowly than it computes float.
    takes = {"cpu": ONNX_FASTEST_FIRST["cpu"], "cuda": (ONNX_FLOAT16, ONNX_FLOAT32)}  # noqa: RUF012
    install = "pip install onnxruntime"
    survives_fork = True  # on the CPU; its CUDA provider then fails to start

    @classmethod
    def install_for(cls, device: Device) -> str:
        return _CUDA_INSTALL if device.kind == "cuda" else cls.install

    @classmethod
    def require(cls, device: Device) -> None:
        onnxruntime = import_onnxruntime()
        if device.kind == "cuda":
            require_cuda_13(device)
            if _CUDA not in onnxruntime.get_available_providers():
                raise UnavailableError(f"the installed package has no CUDA provider; run `{_CUDA_INSTALL}`")
            onnxruntime.preload_dlls()  # finds CUDA and cuDNN in their wheels
            _session(_IDENTITY, device)

    @classmethod
    def require_for(cls, kind: GraphKind, device: Device) -> None:
        cls.require(device)
        version = import_onnxruntime().__version__
        if kind == ONNX_INT8_FOR_GPU and tuple(map(int, version.split(".")[:2])) < (1, 32):
            raise UnavailableError(f"version {version} cannot run the GPU's int8 graph; upgrade it to 1.32 or newer")

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        super().__init__(graph, device, tuning)
        self.version = import_onnxruntime().__version__
        # An export runs the GPU's int8 graph on the CPU to check it. The optimizer would fuse it into kernels
        # that saturate, or move its quantizers and lose their types.
        as_written = graph.kind == ONNX_INT8_FOR_GPU
        path = graph.file.checked_path()
        # By path, the session keeps no second copy of the weights. But it refuses a path that is not UTF-8.
        model = str(path) if as_text(str(path)) == str(path) else path.read_bytes()
        self._session = _session(model, device, self.tuning.threads, optimize=not as_written)

    def _infer(self, batch: InputBatch) -> list[NDArray[Any]]:
        return self._run_padded(batch, self.graph.output_names)

    def _infer_condensed(self, batch: InputBatch) -> list[NDArray[Any]]:
        return self._run_padded(batch, [output.name for output in self.graph.condensed])

    def _run_padded(self, batch: InputBatch, names: list[str]) -> list[NDArray[Any]]:
        if self.device.kind == "cpu":
            return self._run(batch, names)
        # The CUDA provider plans its convolutions and its memory anew for each batch size.
        rows = len(batch)
        if spare_rows := padded_size(rows, self.graph.input.max_batch) - rows:
            batch = np.concatenate([on_host(batch), np.zeros((spare_rows, *batch.shape[1:]), batch.dtype)])
        return [output[:rows] for output in self._run(batch, names)]

    def _run(self, batch: InputBatch, names: list[str]) -> list[NDArray[Any]]:
        if not isinstance(batch, DevicePixels):
            return list(self._session.run(names, {INPUT_NAME: batch}))
        binding = self._session.io_binding()
        binding.bind_input(INPUT_NAME, "cuda", self.device.index, np.uint8, batch.shape, batch.pointer)
        for name in names:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        return list(binding.copy_outputs_to_cpu())


def _session(model: str | bytes, device: Device, threads: int = 1, optimize: bool = True) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoding needs the cores
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if device.kind == "cpu":
        # That optimizer quantizes a float layer between two int8 ones, which undoes a repair.
        return onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=["WeightBiasQuantization"]
        )
    provider = (_CUDA, {"device_id": device.index, "cudnn_conv_algo_search": "HEURISTIC"})
    try:
        session = onnxruntime.InferenceSession(model, options, [provider], enable_fallback=False)
    except RuntimeError as error:
        raise UnavailableError(f"its CUDA provider does not start ({first_line(error)}); check the driver") from error
    if _CUDA not in session.get_providers():  # it lists CUDA as available, then quietly takes the CPU
        raise UnavailableError(f"its CUDA provider does not load; run `{_CUDA_INSTALL}`")
    return session
