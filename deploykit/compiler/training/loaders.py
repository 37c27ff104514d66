"""Turns a sampler's indices into batches. Randomness comes from the seed, epoch, step and rank, and nothing else."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from deploykit.common.config import augmentation as steps
from deploykit.common.core.annotations import VOID
from deploykit.common.core.geometry import Framing
from deploykit.common.core.inputs import Pixels
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.kinds.base import LabelKind
from deploykit.compiler.meaning.reader import Reader
from deploykit.compiler.objectives.base import Tensors
from deploykit.compiler.training.augment import COLOURING_STEPS, build_transform
from deploykit.compiler.training.samplers import Indices, Sampler
from deploykit.compiler.training.seeding import seed_of, seeded
from deploykit.errors import DeploykitError, UsageError
from deploykit.runtime.media.resize import Picture, fit

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MOVING = ("random_resized_crop", "pad_crop", "flip", "iou_crop", "zoom_out")


class TrainingBatch(NamedTuple):
    images: Tensor
    """Normalised NCHW or NCTHW, channels last in memory."""
    labels: Tensor
    """As `label_tensor` makes them."""
    taught: Tensors | None = None
    """The teacher's outputs, if the loader knows them."""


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
    reader: Reader
    device: torch.device

    def __post_init__(self) -> None:
        """Takes up the settings. A subclass raises an error here if it cannot do what the run needs."""
        self.steps = self.sampler.settings.augment or ()
        self.dtype = torch.float16 if self.sampler.settings.amp == "float16" else torch.float32
        self.spec, self.preprocessing = self.reader.frontend.spec, self.reader.frontend.preprocessing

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
        for images, labels, _ in batches:  # closing this generator drops the iterator, which stops its workers
            yield TrainingBatch(images.to(self.device, self.dtype, non_blocking=True), labels.to(self.device))

    def __getitem__(self, work: tuple[int, Indices]) -> TrainingBatch:
        seed, indices = work
        images, labels = zip(*self.read(indices, seed), strict=True)
        transform = build_transform(self.steps, self.spec, self.preprocessing)
        with seeded(seed):
            augmented = [transform(torch.tensor(image.copy()).movedim(-1, -3)) for image in images]
        return TrainingBatch(self.normalised(augmented), label_tensor(self.kind, labels))

    def normalised(self, images: list[Tensor]) -> Tensor:
        """Makes a batch, with the channels last in memory, of uint8 images or clips."""
        pixels = torch.stack(images).movedim(-3, -1).numpy()
        batch = torch.from_numpy(self.preprocessing.normalise(pixels))
        return batch.movedim(1, -1).contiguous().movedim(-1, 1)


class LocatedLoader(TorchLoader):
    """Loads labels that must move with the pixels, such as boxes and masks.

    It moves the whole image first, then resizes it as the front end will, and changes its colours last.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        usable = (*_MOVING, *COLOURING_STEPS)
        for step in self.steps:
            if step.name not in usable:
                raise UsageError(f"{step.name} would leave boxes and masks behind; use some of {', '.join(usable)}.")

    def __getitem__(self, work: tuple[int, Indices]) -> TrainingBatch:
        seed, indices = work
        moves = [self._move(step.arguments) for step in self.steps if step.name in _MOVING]
        if self.preprocessing.tiling:
            moves.insert(0, self._random_tile)
        colouring = [step for step in self.steps if step.name in COLOURING_STEPS]
        colour = build_transform(colouring, self.spec, self.preprocessing)
        images, labels, sizes = [], [], []
        with seeded(seed):
            for whole, label in self.read(indices, seed):
                pixels, label = self._moved(whole, label, moves)
                rgb = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
                fitted = fit(Picture.of(rgb), self.preprocessing, self.spec)
                images.append(colour(torch.tensor(fitted).movedim(-1, 0)))
                labels.append(label)
                sizes.append((pixels.shape[0], pixels.shape[1]))
        framings = [Framing(size, self.spec, self.preprocessing) for size in sizes]
        return TrainingBatch(self.normalised(images), label_tensor(self.kind, labels, framings))

    def _moved(self, pixels: Pixels, label: Any, moves: Sequence[Callable[[Any], Any]]) -> tuple[Pixels, Any]:
        size, shapes = pixels.shape[:2], {} if label is None else self.kind.shapes_of(label)
        boxes = shapes.get("boxes", np.empty((0, 4)))  # iou_crop asks for them, also of an input without a label
        sample = {
            "image": tv_tensors.Image(torch.tensor(pixels).movedim(-1, 0)),
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size, dtype=torch.float32),
        }
        if "points" in shapes:
            sample["points"] = tv_tensors.KeyPoints(shapes["points"], canvas_size=size, dtype=torch.float32)
        if "mask" in shapes:
            sample["mask"] = tv_tensors.Mask(shapes["mask"])
            if sample["mask"].shape != size:
                raise UsageError(f"{label} has another size than its image; resize one of them.")
        for move in moves:
            sample = move(sample)
        if label is not None:
            label = self.kind.moved(label, {name: sample[name].numpy() for name in shapes})
        return sample["image"].movedim(0, -1).numpy(), label

    def _random_tile(self, sample: dict[str, Any]) -> Any:
        height, width = sample["image"].shape[1:]
        return v2.RandomCrop((min(height, self.spec.height), min(width, self.spec.width)))(sample)

    def _move(self, step: object) -> Any:
        """Returns the transform of a sample that a step stands for."""
        fill = {tv_tensors.Image: self.preprocessing.mean_colour, "others": VOID}
        match step:
            case steps.ResizedCrop():
                return partial(_random_crop, step)
            case steps.PadCrop():
                return lambda sample: v2.RandomCrop(sample["image"].shape[1:], step.padding, fill=fill)(sample)
            case steps.Flip():
                flips = {"horizontal": v2.RandomHorizontalFlip(1), "vertical": v2.RandomVerticalFlip(1)}
                return v2.RandomApply([flip for axis, flip in flips.items() if step.axes in (axis, "both")], step.p)
            case steps.IouCrop():
                return v2.RandomIoUCrop(min_scale=step.least_side)
        assert isinstance(step, steps.ZoomOut)
        return v2.RandomZoomOut(fill, (1, step.most), step.p)


def _random_crop(step: steps.ResizedCrop, sample: dict[str, Any]) -> dict[str, Any]:
    """Crops at random, and leaves the resize to the front end: torchvision's would shift a mask by half a pixel."""
    window = v2.RandomResizedCrop.get_params(sample["image"], step.scale, step.ratio)
    return {name: v2.functional.crop(part, *window) for name, part in sample.items()}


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
