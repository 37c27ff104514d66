"""Runs a TensorRT engine through Polygraphy's runner, which owns the CUDA stream and the buffers."""

import os
import sys
import threading
import weakref
from functools import cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from deploykit.common.core.inputs import INPUT_NAME, DevicePixels, InputBatch
from deploykit.common.host.libraries import import_library
from deploykit.errors import UnavailableError


def import_polygraphy(module: str, install: str) -> Any:
    """Imports Polygraphy, which binds to `tensorrt` or to `tensorrt_rtx` when its utilities are first imported.

    Nearly all of its modules import those, so this must come before them.
    """
    config = import_library("polygraphy.config", install)
    wants_rtx = module == "tensorrt_rtx"
    if "polygraphy.util" not in sys.modules:
        config.USE_TENSORRT_RTX = wants_rtx
    elif wants_rtx != config.USE_TENSORRT_RTX:
        raise UnavailableError("this process already uses the other TensorRT; start a new one")
    for user_of_torch in ("polygraphy.util.array", "polygraphy.datatype.torch"):
        # To ask whether an array is a tensor, these would import torch, which takes seconds and a gigabyte.
        type(import_library(user_of_torch, install).torch).is_installed = lambda _: "torch" in sys.modules
    return import_library("polygraphy.backend.trt", install)


@cache
def cuda_runtime() -> Any:
    """Returns Polygraphy's handle on libcudart. It is shown the CUDA 13 wheels, which it would not find."""
    from polygraphy import cuda

    wheels = [str(folder) for entry in sys.path if (folder := Path(entry, "nvidia/cu13/lib")).is_dir()]
    before = os.environ.get("LD_LIBRARY_PATH")
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [*wheels, before]))
    try:
        return cuda.wrapper()
    finally:
        if before is None:
            del os.environ["LD_LIBRARY_PATH"]
        else:
            os.environ["LD_LIBRARY_PATH"] = before


def select_gpu(index: int) -> None:
    """Sets CUDA's current device, which belongs to the calling thread."""
    if status := cuda_runtime().handle.cudaSetDevice(index):
        raise UnavailableError(f"CUDA cannot use GPU {index} (error {status}); see `deploykit doctor`")


class Runner:
    """One execution context, so calls take turns."""

    def __init__(self, backend: Any, engine: Any, owner: object, gpu: int) -> None:
        """Activates the engine. `owner` is the TensorRT runtime that loaded it, and must outlive it."""
        self._gpu = gpu
        self._lock = threading.Lock()
        self._runner = backend.TrtRunner(engine)
        self._runner.activate()
        weakref.finalize(self, _release, self._runner, owner)

    def infer(self, batch: InputBatch, output_names: list[str]) -> list[NDArray[Any]]:
        with self._lock:
            select_gpu(self._gpu)
            outputs = self._runner.infer({INPUT_NAME: as_feed(batch)}, check_inputs=False)
            return [outputs[name].copy() for name in output_names]  # the runner reuses its buffers


def as_feed(batch: InputBatch) -> Any:
    from polygraphy import cuda
    from polygraphy.datatype import DataType

    return cuda.DeviceView(batch.pointer, batch.shape, DataType.UINT8) if isinstance(batch, DevicePixels) else batch


def _release(runner: Any, owner: object) -> None:
    runner.deactivate()
