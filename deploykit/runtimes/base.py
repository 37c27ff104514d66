"""What every runtime shares: input checks, and splitting a batch that is too large."""

from abc import ABC, abstractmethod
from math import prod
from typing import ClassVar

import numpy as np

from deploykit.bundle.manifest import GraphName
from deploykit.bundle.reader import Bundle
from deploykit.core.device_pixels import DevicePixels, InputBatch, on_host
from deploykit.core.inputs import InputSpec
from deploykit.core.outputs import Logits
from deploykit.core.precision import Precision
from deploykit.errors import UsageError
from deploykit.host.cpu import cores
from deploykit.host.machine import Device
from deploykit.runtimes.tuning import Tuning

# A CPU is fastest when one call's activations stay in its cache: one ImageNet-sized image, or many small ones.
_PIXELS_PER_CPU_CALL = 224 * 224


class Runtime(ABC):
    """One graph of a bundle, ready to run on one device. Safe to call from several threads."""

    name: ClassVar[str]
    graphs: ClassVar[dict[str, tuple[GraphName, ...]]]
    """For each kind of device that it runs on, the graphs that it takes, best first."""
    lacks: ClassVar[frozenset[tuple[str, Precision]]] = frozenset()
    """The precisions that it has no kernels for, each with the kind of device."""
    install: ClassVar[str]
    needs_torch: ClassVar[bool] = False
    builds_slowly: ClassVar[bool] = False
    """Whether opening a graph for the first time may take minutes."""
    survives_fork: ClassVar[bool] = False
    """Whether it works in a process that was forked from one that had used it."""
    version: str
    """Of its library. Set when it is opened."""

    def __init__(self, bundle: Bundle, graph: GraphName, device: Device, tuning: Tuning | None = None) -> None:
        self.manifest = bundle.manifest
        self.graph = graph
        self.precision = bundle.manifest.graphs[graph].precision
        self.device = device
        self.tuning = tuning or self.default_tuning(bundle.manifest.input, device)
        self.batch_size = self.tuning.batch_size
        """How many inputs to give each call for the best throughput."""
        self.lanes = self.tuning.streams
        """How many calls to keep in flight."""

    @classmethod
    def default_tuning(cls, spec: InputSpec, device: Device) -> Tuning:
        on_cpu = max(1, _PIXELS_PER_CPU_CALL // prod(spec.pixel_shape[:-1]))
        return Tuning(cores(), cores(), min(spec.max_batch, on_cpu) if device.kind == "cpu" else spec.max_batch)

    @classmethod
    def install_for(cls, device: Device) -> str:
        return cls.install

    @classmethod
    @abstractmethod
    def require(cls, device: Device) -> None:
        """Raises UnavailableError, with the remedy, unless this runtime can use the device on this machine."""

    @abstractmethod
    def _infer(self, batch: InputBatch) -> Logits:
        """Runs a checked, contiguous batch of 1 to `max_batch` images. Only a GPU is given DevicePixels."""

    def run(self, batch: InputBatch) -> Logits:
        """Takes uint8 NHWC pixels or, for a bundle with that layout, normalised float NCHW."""
        spec = self.manifest.input
        if spec.layout == "float_nchw" and batch.dtype == np.uint8 and batch.shape[1:] == spec.pixel_shape:
            batch = self.manifest.preprocessing.normalise(on_host(batch))
        if batch.dtype != spec.dtype or batch.shape[1:] != spec.shape:
            expected = ", ".join(map(str, spec.shape))
            raise UsageError(
                f"This bundle takes {spec.dtype} of shape (N, {expected}), not {batch.dtype} {batch.shape}."
            )
        if not len(batch):
            return np.empty((0, len(self.manifest.classes.labels)), np.float32)
        if not isinstance(batch, DevicePixels):
            batch = np.ascontiguousarray(batch)
        return np.concatenate(
            [self._infer(batch[at : at + spec.max_batch]) for at in range(0, len(batch), spec.max_batch)]
        )
