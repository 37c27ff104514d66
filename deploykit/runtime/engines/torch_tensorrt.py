"""Torch-TensorRT builds an engine from the exported program of `--target gpu`. It then runs as TensorRT's do."""

from pathlib import Path
from typing import ClassVar

from deploykit.common.bundle.graphs import PROGRAM_FLOAT16, PROGRAM_FLOAT32, PROGRAM_INT8, GraphFile
from deploykit.common.host.libraries import import_library
from deploykit.common.host.machine import Device
from deploykit.runtime.engines.base import GraphsTaken
from deploykit.runtime.engines.engine_cache import SerializedEngine
from deploykit.runtime.engines.tensorrt import TensorRtRuntime
from deploykit.runtime.engines.torch import TorchRuntime


class TorchTensorRtRuntime(TensorRtRuntime):
    name = "torch-tensorrt"
    takes: ClassVar[GraphsTaken] = {"cuda": (PROGRAM_INT8, PROGRAM_FLOAT16, PROGRAM_FLOAT32)}
    install = 'pip install cuda-bindings "torch-tensorrt>=2.14"'
    needs_torch = True

    @classmethod
    def require(cls, device: Device) -> None:
        TorchRuntime.require(device)
        import_library("torch_tensorrt.dynamo.lowering.constant_fold_exclusions", cls.install)  # new in 2.14
        super().require(device)

    @classmethod
    def library_version(cls) -> str:
        own = import_library("torch_tensorrt", cls.install).__version__
        return f"{own} with TensorRT {super().library_version()}"

    @classmethod
    def _build(cls, graph: GraphFile, device: Device, timings: Path) -> SerializedEngine:
        cls.require(device)
        from deploykit.runtime.engines.torch_tensorrt_build import build_engine

        return build_engine(graph, device, timings)
