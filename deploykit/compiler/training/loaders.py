"""Turns a sampler's indices into batches. Randomness comes from the seed, epoch, step and rank, and nothing else."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from deploykit.common.config.augmentation import Step
from deploykit.common.core.geometry import Framing
from deploykit.common.core.inputs import Pixels
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.kinds.base import LabelKind
from deploykit.compiler.meaning.reader import Reader
from deploykit.compiler.training.augment import build_transform
from deploykit.compiler.training.samplers import Indices, Sampler
from deploykit.compiler.training.seeding import seed_of, seeded
from deploykit.errors import DeploykitError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class TrainingBatch(NamedTuple):
    images: Tensor
    """Normalised NCHW or NCTHW, channels last in memory."""
    labels: Tensor
    """As `label_tensor` makes them."""


def label_tensor(kind: LabelKind, labels: Sequence[Any], framings: Sequence[Framing] = ()) -> Tensor:
    """Stacks a batch's labels for the supervised loss. All are -1 if any input has no label."""
    if any(label is None for label in labels):
        return torch.full((len(labels),), -1)
    return torch.from_numpy(kind.targets(labels, framings))


@dataclass
class Loader(ABC):
    """Reads the inputs that the sampler picks. A subclass augments them and makes the batches."""

    datasets: Sequence[Dataset]
    kind: LabelKind
    sampler: Sampler
    steps: Sequence[Step]
    reader: Reader
    device: torch.device
    dtype: torch.dtype = torch.float32

    def check(self) -> None:  # noqa: B027
        """Raises an error if this loader cannot do what the run needs."""

    @abstractmethod
    def epoch(self, number: int, start: int = 0) -> Generator[TrainingBatch, None, None]:
        """Yields the batches of an epoch from its step `start` on, exactly as an unbroken pass would give them."""

    @property
    def sees_whole_images(self) -> bool:
        """Whether the steps start from the whole image, and not from the one that prediction would use."""
        return bool(self.kind.shapes) or any(step.resizes for step in self.steps)

    def read(self, indices: Indices, step_seed: int) -> list[tuple[Pixels, Any]]:
        """Returns each readable input, decoded but not augmented, with its label."""
        readable = []
        for index in indices.tolist():
            source, label = self.entry(index)
            image = self.reader.draw(source, step_seed + index, self.sees_whole_images)
            if image is not None:
                readable.append((image, label))
        if not readable:
            raise DeploykitError(f"No input of a whole batch from {self.datasets[0].path} can be read.")
        return readable

    def entry(self, index: int) -> tuple[Path | Pixels, Any]:
        """Returns the input at one of the sampler's indices, and its label or None."""
        for data in self.datasets:
            if index < len(data):
                label = None if data.all_labels is None else data.all_labels[data.rows[index]]
                return data[index], label
            index -= len(data)
        raise IndexError(index)

    def step_seed(self, epoch: int, step: int) -> int:
        return seed_of(self.sampler.seed, self.sampler.rank, epoch, step)


class TorchLoader(Loader):
    """Augments with torchvision. It is its own `DataLoader`'s dataset, in which each item is a whole batch."""

    def epoch(self, number: int, start: int = 0) -> Generator[TrainingBatch, None, None]:
        work = [(self.step_seed(number, step), rows) for step, rows in enumerate(self.sampler.batches(number))]
        loader: DataLoader[TrainingBatch] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=work[start:],
            num_workers=self.sampler.settings.workers,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),  # or it draws from the global one
        )
        with _stop_signals_delayed():
            batches = iter(loader)  # starts the workers
        for images, labels in batches:  # closing this generator drops the iterator, which stops its workers
            yield TrainingBatch(images.to(self.device, self.dtype, non_blocking=True), labels.to(self.device))

    def __getitem__(self, work: tuple[int, Indices]) -> TrainingBatch:
        seed, indices = work
        frontend = self.reader.frontend
        images, labels = zip(*self.read(indices, seed), strict=True)
        transform = build_transform(self.steps, frontend.spec, frontend.preprocessing)
        with seeded(seed):
            augmented = [transform(torch.tensor(image.copy()).movedim(-1, -3)) for image in images]
        return TrainingBatch(self.normalised(augmented), label_tensor(self.kind, labels))

    def normalised(self, images: list[Tensor]) -> Tensor:
        """Makes a batch, with the channels last in memory, of uint8 images or clips."""
        pixels = torch.stack(images).movedim(-3, -1).numpy()
        batch = torch.from_numpy(self.reader.frontend.preprocessing.normalise(pixels))
        return batch.movedim(1, -1).contiguous().movedim(-1, 1)


def _leave_signals_to_the_trainer(_: int) -> None:
    """Makes a worker ignore Ctrl-C and a job scheduler's signal. If it died, the step would fail before it is saved.

    A worker still ends when its loader closes, or when the trainer's process is gone.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _stop_signals_delayed() -> Iterator[None]:
    """Holds SIGINT and SIGTERM back. Workers that start meanwhile inherit that, and so are safe at once."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
