"""What every runtime shares: checking the input, and splitting a batch that is too large."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.bundle.graphs import GraphFile, GraphKind
from deploykit.common.core.inputs import DevicePixels, InputBatch, InputSpec, on_host
from deploykit.common.core.outputs import Outputs, concatenated
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import Device
from deploykit.errors import UsageError
from deploykit.runtime.engines.tuning import Tuning

# One call runs on the GPU while the next is copied there. More would only contend for it and take its memory.
_GPU_LANES = 2

GraphsTaken: TypeAlias = Mapping[str, tuple[GraphKind, ...]]
"""For each kind of device that a runtime runs on, the kinds of graph that it takes there, best first."""


class Runtime(ABC):
    """A library that runs graphs. An instance, called an engine, is one graph that is ready to run on one device.

    An engine is safe to call from several threads.
    """

    name: ClassVar[str]
    takes: ClassVar[GraphsTaken]
    install: ClassVar[str]
    needs_torch: ClassVar[bool] = False
    builds_slowly: ClassVar[bool] = False
    """Whether opening a graph for the first time may take minutes."""
    survives_fork: ClassVar[bool] = False
    """Whether it works in a process that was forked from one that had used it."""
    pixels_per_cpu_call: ClassVar[int] = 224 * 224
    """It sets the usual batch on a CPU, which is fastest when one call's activations stay in its cache."""
    version: str
    """The version of its library. A subclass sets it on opening."""

    def __init__(self, graph: GraphFile, device: Device, tuning: Tuning | None = None) -> None:
        self.graph = graph
        self.precision = graph.precision
        self.device = device
        self.tuning = tuning or self.default_tuning(graph.input, device)
        self.batch_size = self.tuning.batch_size
        """How many inputs to give each call for the best throughput."""
        self.lanes = self.tuning.streams
        """How many calls to keep in flight."""
        self._free_lane = threading.Semaphore(self.lanes) if device.kind == "cuda" else nullcontext()

    @classmethod
    def default_tuning(cls, spec: InputSpec, device: Device) -> Tuning:
        if device.kind == "cuda":
            return Tuning(threads=cores(), streams=_GPU_LANES, batch_size=spec.max_batch)
        fitting_the_cache = max(1, cls.pixels_per_cpu_call // prod(spec.pixel_shape[:-1]))
        return Tuning(threads=cores(), streams=cores(), batch_size=min(spec.max_batch, fitting_the_cache))

    @classmethod
    def install_for(cls, device: Device) -> str:
        """Returns the command that installs this runtime for a device."""
        return cls.install

    @classmethod
    @abstractmethod
    def require(cls, device: Device) -> None:
        """Raises UnavailableError, with the remedy, unless this runtime can use the device on this machine."""

    @classmethod
    def require_for(cls, kind: GraphKind, device: Device) -> None:
        """Raises as `require` does, and also if the installed version cannot run this kind of graph."""
        cls.require(device)

    @abstractmethod
    def _infer(self, batch: InputBatch) -> Sequence[NDArray[Any]]:
        """Runs a checked, contiguous batch of 1 to `max_batch` inputs. Only a GPU is given DevicePixels.

        Returns the graph's outputs in their order, in memory that no later call overwrites.
        """

    def _infer_condensed(self, batch: InputBatch) -> Sequence[NDArray[Any]]:
        """Returns the graph's `condensed` outputs in place of its own. Only a graph for a GPU has any."""
        raise NotImplementedError

    def run(self, batch: InputBatch, condensed: bool = False) -> Outputs:
        """Takes any number of uint8 NHWC images or, for a graph with that layout, normalised float NCHW ones."""
        batch = self._checked(batch)
        if not len(batch):
            outputs = self.graph.condensed if condensed else self.graph.outputs
            return {output.name: np.empty((0, *output.shape), np.float32) for output in outputs}
        infer, largest = self._infer_condensed if condensed else self._infer, self.graph.input.max_batch
        with self._free_lane:
            calls = [infer(batch[start : start + largest]) for start in range(0, len(batch), largest)]
        return concatenated([self._named(arrays, condensed) for arrays in calls])

    def warm_up(self) -> None:
        """Runs a whole batch. An engine may compile for that size, and needs its bundle's files for it.

        On a GPU, each lane in turn meets each padded size. The largest comes first, so the others reuse its memory.
        """
        spec, sizes = self.graph.input, [self.batch_size]
        if self.device.kind == "cuda":
            sizes = [*{padded_size(rows, spec.max_batch) for rows in range(1, spec.max_batch + 1)}] * self.lanes
        for rows in sorted(sizes, reverse=True):
            self.run(np.zeros((rows, *spec.shape), spec.dtype), condensed=bool(self.graph.condensed))

    def _checked(self, batch: InputBatch) -> InputBatch:
        spec = self.graph.input
        if spec.layout == "float_nchw" and batch.dtype == np.uint8 and batch.shape[1:] == spec.pixel_shape:
            batch = self.graph.preprocessing.normalise(on_host(batch))
        if batch.dtype != spec.dtype or batch.shape[1:] != spec.shape:
            expected = ", ".join(map(str, spec.shape))
            raise UsageError(
                f"This bundle takes {spec.dtype} of shape (N, {expected}), not {batch.dtype} {batch.shape}."
            )
        if isinstance(batch, DevicePixels):
            return batch
        return np.ascontiguousarray(batch)

    def _named(self, arrays: Sequence[NDArray[Any]], condensed: bool = False) -> Outputs:
        pairs = zip(self.graph.condensed if condensed else self.graph.outputs, arrays, strict=True)
        return {output.name: np.asarray(array, np.float32) for output, array in pairs}


def padded_size(rows: int, max_batch: int) -> int:
    """Rounds up to a power of two, within `max_batch`. Some libraries prepare anew for each batch size."""
    return min(1 << (rows - 1).bit_length(), max_batch)
