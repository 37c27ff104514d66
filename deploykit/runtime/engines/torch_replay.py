"""Runs a PyTorch network with as little work on the host as a GPU allows.

Launching a network's kernels one by one takes longer than a GPU needs to run them on a small batch. So the launches
are recorded once for each of a few batch sizes, as a CUDA graph, and then replayed. A recording reads and writes fixed
addresses, so each batch is copied into one input buffer, whose spare rows pad it to a recorded size.

All calls to CUDA are in `CudaCalls`. On a CPU, `PlainCalls` takes its place and everything else is the same.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor

from deploykit.common.core.inputs import DevicePixels, InputBatch, InputSpec
from deploykit.errors import first_line
from deploykit.runtime.engines.base import padded_size
from deploykit.runtime.engines.torch_modules import Forward

log = logging.getLogger(__name__)

Recording: TypeAlias = Callable[[], list[Tensor]]
"""Runs the network on what the input buffer now holds. Its outputs last until the next recording runs."""

_WARM_UP_CALLS = 2
_one_capture = threading.Lock()  # PyTorch allows one at a time in a process


class PlainCalls:
    """What each step means on a CPU, where a call has ended when it returns."""

    device = torch.device("cpu")

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def queueing(self) -> AbstractContextManager[Any]:
        """Returns the context in which work is given to the device."""
        return nullcontext()

    def record(self, run: Recording) -> Recording:
        return run

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the work that has been queued so far."""
        return lambda: None


class CudaCalls(PlainCalls):
    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self.device)
        self._capture_stream = torch.cuda.Stream(self.device)
        self._pool = torch.cuda.graph_pool_handle()  # the recordings never run at once, so they share their memory
        # The weights came on that stream. Waiting for the whole device would break a recording in another thread.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        self._can_record = True

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns pinned memory, so that copies do not hold the caller up. PyTorch keeps it for reuse."""
        with torch.cuda.device(self.device):
            return torch.empty(shape, dtype=dtype, pin_memory=True)

    @contextmanager
    def queueing(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def record(self, run: Recording) -> Recording:
        with _one_capture, _timing_convolutions():
            for _ in range(_WARM_UP_CALLS):
                run()
            if not self._can_record:
                return run
            graph = torch.cuda.CUDAGraph()
            try:
                _refuse_waiting(run)
                # Other threads go on using CUDA meanwhile, to decode.
                with torch.cuda.graph(graph, self._pool, self._capture_stream, capture_error_mode="thread_local"):
                    outputs = run()
            except RuntimeError as error:
                log.warning("The network cannot be a CUDA graph (%s), so small batches are slower.", first_line(error))
                torch.cuda.set_stream(self._stream)  # a capture that fails leaves its own stream current
                self._can_record = False
                return run

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record(self._stream)
        return event.synchronize


def _refuse_waiting(run: Recording) -> None:
    """Raises RuntimeError if a run makes the host wait. Its capture would fail, and leave the allocator capturing."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")  # the mode is the whole process's, so "error" would hit other threads
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing CUDA operation" in str(each.message) for each in caught):
        raise RuntimeError("one of its steps makes the host wait for the GPU")


@contextmanager
def _timing_convolutions() -> Iterator[None]:
    """Lets cuDNN try its kernels and keep the fastest. The switch is the whole process's, so it is put back."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


class Replayer:
    """Safe to call from several threads. While the device runs one call's batch, the next is being filled."""

    def __init__(self, forward: Forward, spec: InputSpec, calls: PlainCalls) -> None:
        self._forward, self._calls = forward, calls
        with calls.queueing():
            shape = (spec.max_batch, *spec.shape)
            self._inputs = torch.zeros(shape, dtype=getattr(torch, spec.dtype), device=calls.device)
        self._recordings: dict[int, Recording] = {}
        self._device_is_free = threading.Lock()

    def infer(self, batch: InputBatch, wanted: slice) -> list[NDArray[Any]]:
        """Returns the `wanted` ones among the network's outputs."""
        rows, calls = len(batch), self._calls
        if isinstance(batch, DevicePixels):
            source = torch.as_tensor(batch, device=calls.device)
        else:
            source = calls.host_buffer(batch.shape, self._inputs.dtype)
            source.numpy()[...] = batch
        with self._device_is_free, calls.queueing():
            recording = self._recording_for(padded_size(rows, len(self._inputs)))
            self._inputs[:rows].copy_(source, non_blocking=True)
            outputs = [output[:rows] for output in recording()[wanted]]
            on_host = [calls.host_buffer(each.shape, each.dtype).copy_(each, non_blocking=True) for each in outputs]
            wait = calls.mark()
        wait()
        return [output.numpy().copy() for output in on_host]  # or what the caller keeps would stay pinned

    def _recording_for(self, size: int) -> Recording:
        if size not in self._recordings:
            self._recordings[size] = self._calls.record(partial(self._forward, self._inputs[:size]))
        return self._recordings[size]
