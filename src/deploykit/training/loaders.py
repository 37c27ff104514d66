"""Turns a sampler's indices into batches. Randomness comes from the seed, epoch, step and rank, and nothing else."""

import logging
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from deploykit.config.augmentation import Step
from deploykit.datasets.dataset import Dataset
from deploykit.errors import DeploykitError, InputError
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.resize import Picture, fit
from deploykit.media.source import blaming
from deploykit.models.network import graph_input
from deploykit.spec import Pixels
from deploykit.training.augment import build_transform
from deploykit.training.samplers import Indices, Sampler

log = logging.getLogger(__name__)

T = TypeVar("T")


class Batch(NamedTuple):
    images: Tensor
    """Normalised NCHW or NCTHW, channels last in memory."""
    labels: Tensor
    """-1 where there is none."""


@contextmanager
def seeded(*numbers: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch for a block, and puts its generators back afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    seed = seed_of(*numbers)
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


def seed_of(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class Reader:
    """Decodes as the CPU front end does, and names each unreadable file once."""

    def __init__(self, frontend: CpuFrontEnd) -> None:
        self.frontend = frontend
        self._reported: set[str] = set()

    def read(self, source: Path | Pixels) -> list[Pixels]:
        """The rows that a prediction would average. Empty if it cannot be read."""
        return self._leaving_out(lambda: self.frontend.read(source)[0]) or []

    def draw(self, source: Path | Pixels, seed: int, whole: bool) -> Pixels | None:
        """One image or clip, from a random place in a video: at the input size, or `whole`."""
        return self._leaving_out(partial(self._draw, source, seed, whole))

    def rows(self, data: Dataset) -> Iterator[Pixels]:
        """Each image or clip once, unaugmented."""
        found = False
        for source in data:
            for row in self._middle(source):
                found = True
                yield row
        if not found:
            raise DeploykitError(f"None of the {len(data)} inputs taken from {data.path} can be read.")

    def in_order(self, data: Dataset, batch_size: int) -> Iterator[Tensor]:
        """Those rows as a graph takes them."""
        rows = self.rows(data)
        while batch := list(islice(rows, batch_size)):
            yield graph_input(np.stack(batch), self.frontend.spec, self.frontend.preprocessing)

    def _middle(self, source: Path | Pixels) -> list[Pixels]:
        own = self.frontend
        single = CpuFrontEnd(own.spec, own.preprocessing, own.sampling.model_copy(update={"clips": 1, "crops": 1}))
        return self._leaving_out(lambda: single.read(source)[0]) or []

    def _leaving_out(self, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except InputError as error:
            if str(error) not in self._reported:
                self._reported.add(str(error))
                log.warning("Left out %s.", error)
            return None

    def _draw(self, source: Path | Pixels, seed: int, whole: bool) -> Pixels:
        frontend, length = self.frontend, self.frontend.spec.frames

        def choose(count: int) -> Sequence[int]:
            random = np.random.default_rng(seed)
            return frontend.sampling.indices(count, random.random) if length else [int(random.integers(count))]

        def finish(picture: Picture) -> Pixels:
            return self._whole(picture) if whole else fit(picture, frontend.preprocessing, frontend.spec)

        reduce_for = None if whole else frontend.preprocessing  # a small crop needs every pixel
        with blaming(source):
            if (picture := frontend.still(source, reduce_for)) is not None:
                frames = [finish(picture)] * (length or 1)
            else:
                frames, _ = frontend.frames(source, choose, finish, reduce_for)
            return np.stack(frames) if length else frames[0]

    def _whole(self, picture: Picture) -> Pixels:
        image = Image.fromarray(picture.rgb).resize((picture.width, picture.height))
        return np.asarray(image.convert("L"))[..., None] if self.frontend.spec.channels == 1 else np.asarray(image)


@dataclass
class Loader(ABC):
    datasets: Sequence[Dataset]
    sampler: Sampler
    steps: Sequence[Step]
    reader: Reader
    device: torch.device
    dtype: torch.dtype = torch.float32

    @abstractmethod
    def epoch(self, number: int, start: int = 0) -> Generator[Batch, None, None]:
        """The batches of an epoch from its step `start` on, exactly as an unbroken pass would give them."""

    def samples(self, indices: Indices, step_seed: int) -> tuple[list[Pixels], Tensor]:
        """Decoded and not yet augmented, with labels."""
        images, labels = [], []
        whole = bool(self.steps) and self.steps[0].resizes
        for index in indices.tolist():
            source, label = self.entry(index)
            if (image := self.reader.draw(source, step_seed + index, whole)) is not None:
                images.append(image)
                labels.append(label)
        if not images:
            raise DeploykitError(f"No input of a whole batch from {self.datasets[0].path} can be read.")
        return images, torch.tensor(labels)

    def entry(self, index: int) -> tuple[Path | Pixels, int]:
        for data in self.datasets:
            if index < len(data):
                return data[index], -1 if data.all_labels is None else data.all_labels[data.rows[index]]
            index -= len(data)
        raise IndexError(index)

    def step_seed(self, epoch: int, step: int) -> int:
        return seed_of(self.sampler.seed, self.sampler.rank, epoch, step)


class TorchLoader(Loader):
    def epoch(self, number: int, start: int = 0) -> Generator[Batch, None, None]:
        work = [(self.step_seed(number, step), rows) for step, rows in enumerate(self.sampler.batches(number))][start:]
        loader: DataLoader[Batch] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=work,
            num_workers=self.sampler.settings.workers,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=_leave_signals_to_the_trainer,
            generator=torch.Generator(),  # or it draws from the global one
        )
        for images, labels in loader:  # closing this generator drops the iterator, which stops its workers
            yield Batch(images.to(self.device, self.dtype, non_blocking=True), labels.to(self.device))

    def __getitem__(self, work: tuple[int, Indices]) -> Batch:
        seed, indices = work
        frontend = self.reader.frontend
        images, labels = self.samples(indices, seed)
        transform = build_transform(self.steps, frontend.spec, frontend.preprocessing)
        with seeded(seed):
            augmented = torch.stack([transform(torch.tensor(image.copy()).movedim(-1, -3)) for image in images])
        normalised = torch.from_numpy(frontend.preprocessing.normalise(augmented.movedim(-3, -1).numpy()))
        return Batch(normalised.movedim(1, -1).contiguous().movedim(-1, 1), labels)


def _leave_signals_to_the_trainer(_: int) -> None:
    """Ctrl-C reaches a whole process group. A worker that died of it would fail the step before it is saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgrp"):
        os.setpgrp()
