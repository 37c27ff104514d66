"""Runs a PyTorch network with as little work on the host as a GPU allows.

Launching a network's kernels one by one takes longer than a GPU needs to run them on a small batch. So the launches
are recorded once for each of a few batch sizes, as a CUDA graph, and then replayed. A recording reads and writes fixed
addresses, so each batch is copied into one input buffer, whose spare rows pad it to a recorded size.

All calls to CUDA are in `CudaCalls`. On a CPU, `PlainCalls` takes its place and everything else is the same.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor

from deploykit.common.bundle.graphs import GraphFile
from deploykit.common.core.inputs import DevicePixels, InputBatch
from deploykit.errors import first_line
from deploykit.runtime.engines.base import padded_size
from deploykit.runtime.engines.torch_modules import Forward

log = logging.getLogger(__name__)

Recording: TypeAlias = Callable[[], list[Tensor]]
"""Runs the network on what the input buffer now holds. Its outputs last until the next recording runs."""

_WARM_UP_CALLS = 3
_one_capture = threading.Lock()  # PyTorch allows one at a time in a process


class PlainCalls:
    """What each step means on a CPU, where a call has ended when it returns."""

    device = torch.device("cpu")

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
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
        torch.cuda.synchronize(self.device)  # the weights came on another stream

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.cuda.device(self.device):
            return torch.empty(shape, dtype=dtype, pin_memory=True)

    @contextmanager
    def queueing(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def record(self, run: Recording) -> Recording:
        graph = torch.cuda.CUDAGraph()
        with _one_capture, _timing_convolutions():
            for _ in range(_WARM_UP_CALLS):
                run()
            try:
                # Other threads go on using CUDA meanwhile, to decode.
                with torch.cuda.graph(graph, self._pool, self._capture_stream, capture_error_mode="thread_local"):
                    outputs = run()
            except RuntimeError as error:
                log.warning("The network cannot be a CUDA graph (%s), so small batches are slower.", first_line(error))
                torch.cuda.set_stream(self._stream)  # a capture that fails leaves its own stream current
                return run

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record(self._stream)
        return event.synchronize


@contextmanager
def _timing_convolutions() -> Iterator[None]:
    """Lets cuDNN try its kernels and keep the fastest. The switch is the whole process's, so it is put back."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@dataclass(frozen=True)
class _Lane:
    """Host memory for one call in flight. It is pinned for a GPU, so that copies do not hold the caller up."""

    inputs: Tensor
    outputs: list[Tensor]


class Replayer:
    """Safe to call from several threads. While the device runs one lane's batch, the other lane is being filled."""

    def __init__(self, forward: Forward, graph: GraphFile, calls: PlainCalls, lanes: int) -> None:
        self._forward, self._calls = forward, calls
        spec = graph.input
        shape, dtype = (spec.max_batch, *spec.shape), getattr(torch, spec.dtype)
        with calls.queueing():
            self._inputs = torch.zeros(shape, dtype=dtype, device=calls.device)
        self._recordings: dict[int, Recording] = {}
        self._device_is_free = threading.Lock()
        self._free_lanes: SimpleQueue[_Lane] = SimpleQueue()
        for _ in range(lanes):
            outputs = [calls.host_buffer((spec.max_batch, *each.shape), torch.float32) for each in graph.outputs]
            self._free_lanes.put(_Lane(calls.host_buffer(shape, dtype), outputs))

    def infer(self, batch: InputBatch) -> list[NDArray[Any]]:
        rows = len(batch)
        lane = self._free_lanes.get()
        try:
            if isinstance(batch, DevicePixels):
                source = torch.as_tensor(batch, device=self._calls.device)
            else:
                source = lane.inputs[:rows]
                source.numpy()[...] = batch
            wait = self._queue(source, lane)
            wait()
            return [output[:rows].numpy().copy() for output in lane.outputs]
        finally:
            self._free_lanes.put(lane)

    def _queue(self, source: Tensor, lane: _Lane) -> Callable[[], None]:
        rows = len(source)
        with self._device_is_free, self._calls.queueing():
            recording = self._recording_for(padded_size(rows, len(self._inputs)))
            self._inputs[:rows].copy_(source, non_blocking=True)
            for on_host, output in zip(lane.outputs, recording(), strict=True):
                on_host[:rows].copy_(output[:rows], non_blocking=True)
            return self._calls.mark()

    def _recording_for(self, size: int) -> Recording:
        if size not in self._recordings:
            self._recordings[size] = self._calls.record(partial(self._forward, self._inputs[:size]))
        return self._recordings[size]
