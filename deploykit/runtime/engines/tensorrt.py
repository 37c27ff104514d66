"""TensorRT and TensorRT for RTX. They differ in their module, and in what an engine is tied to."""

import hashlib
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import NDArray

from deploykit.common.bundle.graphs import ONNX_FASTEST_FIRST, GraphFile
from deploykit.common.core.inputs import InputBatch
from deploykit.common.host.libraries import import_library
from deploykit.common.host.machine import Device, require_cuda_13, require_gpu
from deploykit.errors import UnavailableError
from deploykit.runtime.engines.base import GraphsTaken, Runtime
from deploykit.runtime.engines.engine_cache import EngineKey, SerializedEngine, cached_engine
from deploykit.runtime.engines.tensorrt_build import build_engine, loader_for, logger_for
from deploykit.runtime.engines.tuning import Tuning
from deploykit.spelling import flag


class TensorRtRuntime(Runtime):
    name = "tensorrt"
    takes: ClassVar[GraphsTaken] = {"cuda": ONNX_FASTEST_FIRST["gpu"]}
    install = "pip install cuda-bindings tensorrt"
    builds_slowly = True
    module: ClassVar[str] = "tensorrt"
    portable: ClassVar[bool] = False
    """Whether an engine is built without a GPU and specialised when it is loaded. Such a build times no kernels."""

    @classmethod
    def require(cls, device: Device) -> None:
        import_library(cls.module, cls.install)
        import_library("cuda.bindings.runtime", cls.install)
        require_cuda_13(device)

    @classmethod
    def library_version(cls) -> str:
        return str(import_library(cls.module, cls.install).__version__)

    @classmethod
    def engine_key(cls, graph: GraphFile, device: Device) -> EngineKey:
        hardware = f"{'any RTX GPU' if cls.portable else require_gpu(device)}, {platform.system()} {platform.machine()}"
        return EngineKey(graph.file.sha256, graph.input.max_batch, cls.name, cls.library_version(), hardware)

    @classmethod
    def compile(cls, graph: GraphFile, device: Device, rejected: SerializedEngine | None = None) -> SerializedEngine:
        key = cls.engine_key(graph, device)
        name = hashlib.sha256(f"{key.version} {key.hardware}".encode()).hexdigest()[:16]
        timings = key.path.with_name(f"{cls.name}-{name}.timings")
        return cached_engine(key, lambda: cls._build(graph, device, timings), rejected)

    @classmethod
    def _build(cls, graph: GraphFile, device: Device, timings: Path) -> SerializedEngine:
        if not cls.portable:
            cls.require(device)
            from deploykit.runtime.engines.tensorrt_runner import select_gpu

            select_gpu(device.index)
        trt = import_library(cls.module, cls.install)
        return build_engine(trt, graph.file.checked_path(), graph.input, None if cls.portable else timings)

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        from deploykit.runtime.engines.tensorrt_runner import Runner, select_gpu  # it imports CUDA's bindings

        super().__init__(graph, device, tuning)
        self.version = self.library_version()
        trt = import_library(self.module, self.install)
        select_gpu(device.index)
        logger = logger_for(trt)

        def load(engine: SerializedEngine) -> Any:
            logger.errors = []
            return loader_for(trt).deserialize_cuda_engine(engine.plan)

        cached = self.compile(graph, device)
        loaded = load(cached)
        if loaded is None:
            loaded = load(self.compile(graph, device, rejected=cached))
        if loaded is None:
            raise UnavailableError(f"its engine does not load on this GPU ({''.join(logger.errors[:1])})")
        kernels = self.engine_key(graph, device).path.with_suffix(".kernels")
        self._runner = Runner(trt, loaded, graph, device.index, self.lanes, kernels)

    def _infer(self, batch: InputBatch) -> Sequence[NDArray[Any]]:
        return self._runner.infer(batch, self.graph.outputs)

    def _infer_condensed(self, batch: InputBatch) -> Sequence[NDArray[Any]]:
        return self._runner.infer(batch, self.graph.condensed)


class TensorRtRtxRuntime(TensorRtRuntime):
    name = "tensorrt-rtx"
    install = "pip install cuda-bindings tensorrt-rtx"
    module = "tensorrt_rtx"
    portable = True

    @classmethod
    def require(cls, device: Device) -> None:
        super().require(device)
        gpu = require_gpu(device)
        if gpu.capability not in ((8, 0), (8, 6), (8, 9)) and gpu.capability < (12, 0):
            raise UnavailableError(
                f"its engines are for compute capability 8.0, 8.6, 8.9, or 12.0 and up, and this GPU is {gpu}; "
                f"use {flag('runtime', 'tensorrt')}, after `{TensorRtRuntime.install}`"
            )
