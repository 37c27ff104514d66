"""Runs a TensorRT engine through its own API, as CUDA graphs, from pinned memory.

A lane has a stream and all the memory of one call, so lanes run side by side. A CUDA graph holds the state of the
execution context that it was recorded from, so a lane has a context for each padded batch size.
"""

import ctypes
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from math import prod
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart
from numpy.typing import NDArray

from deploykit.common.bundle.graphs import GraphFile
from deploykit.common.core.inputs import INPUT_NAME, DevicePixels, InputBatch
from deploykit.common.core.outputs import OutputSpec
from deploykit.common.host.scratch import write_atomically
from deploykit.errors import UnavailableError
from deploykit.runtime.engines.base import padded_size

log = logging.getLogger(__name__)


def select_gpu(index: int) -> None:
    """Sets CUDA's current device, which belongs to the calling thread."""
    _cuda("cudaSetDevice", index)


def _cuda(function: str, *arguments: object) -> Any:
    status, *results = getattr(cudart, function)(*arguments)
    if status != cudart.cudaError_t.cudaSuccess:
        raise UnavailableError(f"{function} fails with {status.name}; see `deploykit doctor` and `nvidia-smi`")
    return results[0] if results else None


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise UnavailableError("TensorRT cannot run its engine; see whether `nvidia-smi` shows free memory")


class _Lane:
    def __init__(self, trt: Any, engine: Any, graph: GraphFile, cleanup: ExitStack) -> None:
        def owned(create: str, argument: int, destroy: str) -> int:
            handle = _cuda(create, argument)
            cleanup.callback(getattr(cudart, destroy), handle)
            return int(handle)

        self.stream = owned("cudaStreamCreateWithFlags", cudart.cudaStreamNonBlocking, "cudaStreamDestroy")
        self.scratch = owned("cudaMalloc", engine.device_memory_size_v2, "cudaFree")
        self.on_gpu: dict[str, int] = {}
        self.on_host: dict[str, NDArray[Any]] = {}
        self.launches: dict[int, Callable[[], object]] = {}
        shapes = {INPUT_NAME: graph.input.shape} | {each.name: each.shape for each in graph.all_outputs}
        for name, one_row in shapes.items():
            shape, dtype = (graph.input.max_batch, *one_row), np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
            size = prod(shape) * dtype.itemsize
            self.on_gpu[name] = owned("cudaMalloc", size, "cudaFree")
            if graph.condensed and name in graph.output_names:  # seldom asked for, and too large to pin
                self.on_host[name] = np.empty(shape, dtype)
            else:
                pinned = (ctypes.c_byte * size).from_address(owned("cudaMallocHost", size, "cudaFreeHost"))
                self.on_host[name] = np.frombuffer(pinned, dtype).reshape(shape)

    def run(self, batch: InputBatch, launch: Callable[[], object], names: Sequence[str]) -> list[NDArray[Any]]:
        staged = self.on_host[INPUT_NAME][: len(batch)]
        if isinstance(batch, DevicePixels):  # it is copied too, since a slice may not be aligned as TensorRT requires
            source = batch.pointer
        else:
            staged[...], source = batch, staged.ctypes.data
        self._copy(self.on_gpu[INPUT_NAME], source, staged.nbytes)
        launch()
        outputs = [self.on_host[name][: len(batch)] for name in names]
        for name, output in zip(names, outputs, strict=True):
            self._copy(output.ctypes.data, self.on_gpu[name], output.nbytes)
        _cuda("cudaStreamSynchronize", self.stream)
        return [output.copy() for output in outputs]

    def _copy(self, target: int, source: int, size: int) -> None:
        _cuda("cudaMemcpyAsync", target, source, size, cudart.cudaMemcpyKind.cudaMemcpyDefault, self.stream)


class Runner:
    """Safe to call from several threads. In `kernels`, TensorRT for RTX keeps those that it compiles for this GPU."""

    def __init__(self, trt: Any, engine: Any, graph: GraphFile, gpu: int, lanes: int, kernels: Path) -> None:
        self._engine, self._spec, self._gpu, self._kernels = engine, graph.input, gpu, kernels
        self._config = engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._kernel_cache = self._use_kernel_cache(trt) if hasattr(self._config, "create_runtime_cache") else None
        self._contexts: list[Any] = []
        self._one_recording, self._can_record = threading.Lock(), True
        self._cleanup = ExitStack()
        weakref.finalize(self, self._cleanup.close)
        self._free_lanes: SimpleQueue[_Lane] = SimpleQueue()
        for _ in range(lanes):
            self._free_lanes.put(_Lane(trt, engine, graph, self._cleanup))

    def infer(self, batch: InputBatch, outputs: Sequence[OutputSpec]) -> list[NDArray[Any]]:
        select_gpu(self._gpu)
        size = padded_size(len(batch), self._spec.max_batch)
        lane = self._free_lanes.get()
        try:
            if size not in lane.launches:
                with self._one_recording:
                    lane.launches[size] = self._recorded(self._context_for(lane, size), lane.stream)
            return lane.run(batch, lane.launches[size], [each.name for each in outputs])
        finally:
            self._free_lanes.put(lane)

    def _use_kernel_cache(self, trt: Any) -> Any:
        # By default it starts with slow kernels that fit any shape, and a recording would keep those.
        strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._config.dynamic_shapes_kernel_specialization_strategy = strategy
        cache = self._config.create_runtime_cache()
        with suppress(OSError):
            cache.deserialize(self._kernels.read_bytes())  # it ignores those of another GPU or driver
        self._config.set_runtime_cache(cache)
        return cache

    def _context_for(self, lane: _Lane, rows: int) -> Any:
        engine, profiles = self._engine, range(self._engine.num_optimization_profiles)
        narrowest = [at for at in profiles if rows <= engine.get_tensor_profile_shape(INPUT_NAME, at)[2][0]][-1]
        context = engine.create_execution_context(self._config)
        _check(context is not None)
        self._contexts.append(context)
        _check(context.set_optimization_profile_async(narrowest, lane.stream))
        context.set_device_memory(lane.scratch, engine.device_memory_size_v2)
        _check(context.set_input_shape(INPUT_NAME, (rows, *self._spec.shape)))
        _check(all(context.set_tensor_address(name, address) for name, address in lane.on_gpu.items()))
        return context

    def _recorded(self, context: Any, stream: int) -> Callable[[], object]:
        """Returns a function that queues a run of the context: as a CUDA graph, if it can be one."""
        _check(context.execute_async_v3(stream))  # the first run prepares for the shape, which cannot be recorded
        _cuda("cudaStreamSynchronize", stream)
        if self._kernel_cache is not None:
            with suppress(OSError):  # without a cache, they are compiled at every start
                write_atomically(self._kernels, bytes(self._kernel_cache.serialize()))
        if self._can_record:
            # Other threads go on using CUDA meanwhile.
            _cuda("cudaStreamBeginCapture", stream, cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
            is_queued = context.execute_async_v3(stream)
            status, graph = cudart.cudaStreamEndCapture(stream)
            if status == cudart.cudaError_t.cudaSuccess:
                self._cleanup.callback(cudart.cudaGraphDestroy, graph)
                if is_queued:
                    executable = _cuda("cudaGraphInstantiate", graph, 0)
                    self._cleanup.callback(cudart.cudaGraphExecDestroy, executable)
                    return lambda: _cuda("cudaGraphLaunch", executable, stream)
            cudart.cudaGetLastError()  # which clears it
            log.warning("The engine cannot be a CUDA graph, so small batches are slower.")
            self._can_record = False
        return lambda: _check(context.execute_async_v3(stream))
