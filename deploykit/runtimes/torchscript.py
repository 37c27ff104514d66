"""TorchScript, in float32."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

from numpy.typing import NDArray

from deploykit.bundle.graphs import TORCHSCRIPT_FLOAT32, GraphFile
from deploykit.core.device_pixels import DevicePixels, InputBatch
from deploykit.core.inputs import InputSpec
from deploykit.errors import UnavailableError
from deploykit.host.libraries import import_library, import_torchscript
from deploykit.host.machine import Device, require_gpu, require_gpu_for_torch
from deploykit.runtimes.base import GraphsTaken, Runtime
from deploykit.runtimes.tuning import Tuning


def move_constants(module: Any, device: str) -> None:
    """A trace records `device=x.device` as the constant "cpu", which `map_location` leaves as it is."""
    for part in module.modules():
        for name in part._c._method_names():  # a part that ran twice has a method for each call
            for node in part._c._get_method(name).graph.findAllNodes("prim::Constant"):
                if node.output().type().kind() == "DeviceObjType":
                    node.s_("value", device)


class TorchScriptRuntime(Runtime):
    name = "torchscript"
    takes: ClassVar[GraphsTaken] = {"cpu": (TORCHSCRIPT_FLOAT32,), "cuda": (TORCHSCRIPT_FLOAT32,)}
    install = "pip install torch"
    needs_torch = True

    @classmethod
    def require(cls, device: Device) -> None:
        if device.kind == "cuda":
            require_gpu(device)
        torch = import_library("torch", cls.install)
        if device.kind == "cuda":
            require_gpu_for_torch(torch.version.cuda, device)
        if device.kind == "cuda" and not torch.cuda.is_available():
            raise UnavailableError(f"torch {torch.__version__} cannot use this driver; install a CUDA build that can")

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        super().__init__(graph, device, tuning)
        self.version = import_library("torch", self.install).__version__
        self._module = self._load()

    @classmethod
    def default_tuning(cls, spec: InputSpec, device: Device) -> Tuning:
        usual = super().default_tuning(spec, device)
        if device.kind == "cuda":
            return usual
        # torch spreads one call over its own threads, which are the whole process's and so are left alone.
        return Tuning(usual.threads, 2, min(spec.max_batch, max(usual.batch_size, 8 // (spec.frames or 1))))

    def _load(self) -> Callable[[Any], Any]:
        # torch.jit is deprecated, and says so. It also refuses a path that is not UTF-8.
        with warnings.catch_warnings(action="ignore"), self.graph.file.checked_path().open("rb") as file:
            module = import_torchscript().load(file, map_location=str(self.device))
        move_constants(module, str(self.device))
        return module  # type: ignore[no-any-return]

    def _infer(self, batch: InputBatch) -> list[NDArray[Any]]:
        import torch

        device = str(self.device)
        # The JIT's optimizer would compile fused kernels anew for each batch size.
        with torch.inference_mode(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            on_device = isinstance(batch, DevicePixels)
            tensor = torch.as_tensor(batch, device=device) if on_device else torch.tensor(batch, device=device)
            returned = self._module(tensor)
            outputs = [returned] if isinstance(returned, torch.Tensor) else returned
            return [output.float().cpu().numpy() for output in outputs]
