"""TorchScript, run just as `torch.jit.load` would give it: the float model, or the quantized one."""

from typing import Any, ClassVar

from numpy.typing import NDArray

from deploykit.common.bundle.graphs import (
    TORCHSCRIPT_FLOAT32,
    TORCHSCRIPT_INT8_FOR_CPU,
    TORCHSCRIPT_INT8_FOR_GPU,
    GraphFile,
)
from deploykit.common.core.inputs import DevicePixels, InputBatch
from deploykit.common.host.machine import Device
from deploykit.runtime.engines.base import GraphsTaken
from deploykit.runtime.engines.torch import TorchBasedRuntime
from deploykit.runtime.engines.tuning import Tuning

# The quantized network is slower than the float one here, so it runs only if `--precision int8` asks for it.
_KINDS = (TORCHSCRIPT_FLOAT32, TORCHSCRIPT_INT8_FOR_CPU, TORCHSCRIPT_INT8_FOR_GPU)


class TorchScriptRuntime(TorchBasedRuntime):
    name = "torchscript"
    takes: ClassVar[GraphsTaken] = {"cpu": _KINDS, "cuda": _KINDS}

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        from deploykit.runtime.engines.torch_modules import forward_of, load_module

        super().__init__(graph, device, tuning)
        self._forward = forward_of(load_module(graph, str(device)))

    def _infer(self, batch: InputBatch) -> list[NDArray[Any]]:
        import torch

        as_tensor = torch.as_tensor if isinstance(batch, DevicePixels) else torch.tensor  # an array may be read-only
        return [output.cpu().numpy() for output in self._forward(as_tensor(batch, device=str(self.device)))]
