"""The `torch` runtime, for a GPU host that has PyTorch and nothing else: float16, channels last and CUDA graphs."""

from typing import Any, ClassVar

from numpy.typing import NDArray

from deploykit.common.bundle.graphs import (
    PROGRAM_FLOAT16,
    PROGRAM_FLOAT32,
    TORCHSCRIPT_FLOAT16,
    TORCHSCRIPT_FLOAT32,
    GraphFile,
)
from deploykit.common.core.inputs import InputBatch, InputSpec
from deploykit.common.host.libraries import import_library
from deploykit.common.host.machine import Device, require_gpu, require_gpu_for_torch
from deploykit.errors import UnavailableError
from deploykit.runtime.engines.base import GraphsTaken, Runtime
from deploykit.runtime.engines.tuning import Tuning

_FRAMES_PER_CPU_CALL = 8


class TorchBasedRuntime(Runtime):
    """What the runtimes that run on PyTorch share. Each imports torch only when it is opened."""

    install = "pip install torch"
    needs_torch = True

    @classmethod
    def require(cls, device: Device) -> None:
        if device.kind != "cuda":
            import_library("torch", cls.install)
            return
        require_gpu(device)  # first, because importing torch takes seconds
        torch = import_library("torch", cls.install)
        require_gpu_for_torch(torch.version.cuda, device)
        if not torch.cuda.is_available():
            raise UnavailableError(f"torch {torch.__version__} cannot use this driver; install a CUDA build that can")

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        super().__init__(graph, device, tuning)
        self.version = import_library("torch", self.install).__version__

    @classmethod
    def default_tuning(cls, spec: InputSpec, device: Device) -> Tuning:
        usual = super().default_tuning(spec, device)
        if device.kind == "cuda":
            return usual
        # torch spreads one call over its own threads, which are the whole process's and so are left alone.
        batch_size = max(usual.batch_size, _FRAMES_PER_CPU_CALL // (spec.frames or 1))
        return Tuning(usual.threads, streams=2, batch_size=min(spec.max_batch, batch_size))


class TorchRuntime(TorchBasedRuntime):
    name = "torch"
    takes: ClassVar[GraphsTaken] = {
        "cpu": (PROGRAM_FLOAT32, TORCHSCRIPT_FLOAT32),
        "cuda": (PROGRAM_FLOAT16, TORCHSCRIPT_FLOAT16, PROGRAM_FLOAT32, TORCHSCRIPT_FLOAT32),
    }

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        from deploykit.runtime.engines.torch_modules import forward_of
        from deploykit.runtime.engines.torch_replay import CudaCalls, PlainCalls, Replayer

        super().__init__(graph, device, tuning)
        forward = forward_of(self._load())
        calls = CudaCalls(device.index) if device.kind == "cuda" else PlainCalls()
        self._replayer = Replayer(forward, graph.input, calls)

    def _load(self) -> Any:
        """Loads the network as a function of a batch that is on the device."""
        import torch

        from deploykit.runtime.engines.torch_modules import load_module, prefer_channels_last

        spec, device = self.graph.input, str(self.device)
        module = load_module(self.graph, device)
        prefer_channels_last(module, torch.zeros(2, *spec.shape, dtype=getattr(torch, spec.dtype), device=device))
        return module

    def _infer(self, batch: InputBatch) -> list[NDArray[Any]]:
        return self._replayer.infer(batch, slice(len(self.graph.outputs)))

    def _infer_condensed(self, batch: InputBatch) -> list[NDArray[Any]]:
        return self._replayer.infer(batch, slice(len(self.graph.outputs), None))
