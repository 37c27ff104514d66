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
from deploykit.common.core.device_pixels import InputBatch
from deploykit.common.host.machine import Device
from deploykit.runtime.engines.base import GraphsTaken
from deploykit.runtime.engines.torch_base import TorchBasedRuntime
from deploykit.runtime.engines.tuning import Tuning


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
        self._replayer = Replayer(forward, graph, calls, self.lanes)

    def _load(self) -> Any:
        """The network as a function of a batch that is on the device."""
        import torch

        from deploykit.runtime.engines.torch_modules import load_module, prefer_channels_last

        spec, device = self.graph.input, str(self.device)
        module = load_module(self.graph, device)
        prefer_channels_last(module, torch.zeros(2, *spec.shape, dtype=getattr(torch, spec.dtype), device=device))
        return module

    def _infer(self, batch: InputBatch) -> list[NDArray[Any]]:
        return self._replayer.infer(batch)
