"""Torch-TensorRT: the `torch` runtime, with the exported program of `--target gpu` compiled by TensorRT."""

from typing import Any

from deploykit.common.bundle.graphs import PROGRAM_FLOAT16, PROGRAM_FLOAT32
from deploykit.common.host.libraries import import_library
from deploykit.common.host.locations import cache_dir
from deploykit.common.host.machine import Device
from deploykit.runtime.engines.torch import TorchRuntime


class TorchTensorRtRuntime(TorchRuntime):
    name = "torch-tensorrt"
    takes = {"cuda": (PROGRAM_FLOAT16, PROGRAM_FLOAT32)}  # noqa: RUF012
    install = "pip install torch-tensorrt"
    builds_slowly = True

    @classmethod
    def require(cls, device: Device) -> None:
        super().require(device)
        import_library("torch_tensorrt", cls.install)

    def _load(self) -> Any:
        import torch
        import torch_tensorrt

        from deploykit.runtime.engines.torch_modules import load_program

        self.version += f" with Torch-TensorRT {torch_tensorrt.__version__}"
        spec = self.graph.input
        largest = (max(2, spec.max_batch), *spec.shape)
        batches = torch_tensorrt.Input(
            min_shape=(1, *spec.shape), opt_shape=largest, max_shape=largest, dtype=getattr(torch, spec.dtype)
        )
        cache = cache_dir() / "engines" / f"torch-tensorrt-{torch_tensorrt.__version__}"
        cache.mkdir(parents=True, exist_ok=True)
        with torch.cuda.device(self.device.index):
            return torch_tensorrt.dynamo.compile(
                load_program(self.graph, str(self.device)),
                arg_inputs=[batches],
                device=str(self.device),
                pass_through_build_failures=True,  # or a failed build runs in PyTorch without a word
                min_block_size=1,
                timing_cache_path=str(cache / "timings"),
                engine_cache_dir=str(cache / "plans"),
                cache_built_engines=True,
                reuse_cached_engines=True,
                immutable_weights=False,  # its cache holds refittable engines only
            )
