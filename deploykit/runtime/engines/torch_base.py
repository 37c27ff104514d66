"""What the runtimes that run on PyTorch share. Importing this does not import torch."""

from deploykit.common.bundle.graphs import GraphFile
from deploykit.common.core.inputs import InputSpec
from deploykit.common.host.libraries import import_library
from deploykit.common.host.machine import Device, require_gpu, require_gpu_for_torch
from deploykit.errors import UnavailableError
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.tuning import Tuning

_FRAMES_PER_CPU_CALL = 8


class TorchBasedRuntime(Runtime):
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
