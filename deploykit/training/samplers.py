"""Which inputs make up each batch. An epoch is a function of the seed and its number, so it can be replayed."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from deploykit.config.training import TrainingSettings
from deploykit.errors import UsageError

Indices = NDArray[np.int64]


class Sampler:
    """Indices run through the datasets in order: `data` first, then those of `mix`."""

    def __init__(
        self,
        sizes: Sequence[int],
        labels: Sequence[int] | None,
        settings: TrainingSettings,
        seed: int,
        rank: int,
        world: int,
    ) -> None:
        self.sizes, self.settings, self.seed, self.rank, self.world = sizes, settings, seed, rank, world
        if settings.sampler != "random" and labels is None:
            raise UsageError(f"The {settings.sampler} sampler needs labelled data.")
        self._labels = np.asarray(labels[: sizes[0]] if labels else [], np.int64)
        self._members = [np.flatnonzero(self._labels == label) for label in np.unique(self._labels)]
        if settings.sampler == "pk" and len(self._members) < settings.classes_per_batch:
            raise UsageError(f"train.classes_per_batch exceeds the {len(self._members)} classes that the data has.")
        self.steps_per_epoch = len(self.batches(0))
        if not self.steps_per_epoch:
            raise UsageError(
                f"{sizes[0]} inputs do not fill one batch; lower train.batch_size, or use last_batch: fill."
            )

    def batches(self, epoch: int) -> list[Indices]:
        """This process's batches. Every process gets the same number, or one would wait for the others forever."""
        random = np.random.default_rng([self.seed, epoch])
        order = self._pk(random) if self.settings.sampler == "pk" else self._shuffled(random)
        if self.settings.mix:
            order = self._mixed(order, random)
        round_size = self.settings.batch_size * self.world
        whole, rest = divmod(len(order), round_size)
        tail = order[whole * round_size :]
        if not rest or self.settings.last_batch == "drop":
            tail = tail[:0]
        else:
            least = round_size if self.settings.last_batch == "fill" else self.world
            tail = np.concatenate([tail, np.resize(order, max(0, least - rest))])
        own = list(order[: whole * round_size].reshape(whole, self.world, self.settings.batch_size)[:, self.rank])
        return [*own, np.array_split(tail, self.world)[self.rank]] if len(tail) else own

    def _shuffled(self, random: np.random.Generator) -> Indices:
        if self.settings.sampler == "random":
            return random.permutation(self.sizes[0])
        # Each class is spread evenly over the epoch, so every stretch of it has the data's proportions.
        places = np.empty(self.sizes[0])
        for members in self._members:
            places[random.permutation(members)] = (np.arange(len(members)) + random.random()) / len(members)
        return np.argsort(places)

    def _pk(self, random: np.random.Generator) -> Indices:
        classes = self.settings.classes_per_batch
        each = self.settings.batch_size // classes
        sizes = np.array([len(members) for members in self._members])
        chances = sizes / sizes.sum() if self.settings.class_draw == "size" else None
        return np.concatenate(
            [
                random.choice(self._members[label], each, replace=sizes[label] < each)
                for _ in range(self._whole_rounds(self.settings.batch_size))
                for label in random.choice(len(sizes), classes, replace=False, p=chances)
            ]
        )

    def _mixed(self, order: Indices, random: np.random.Generator) -> Indices:
        """An epoch is one pass over `data`. The other datasets are reshuffled as often as that takes."""
        shares = [part.rows(self.settings.batch_size) for part in self.settings.mix]
        own = self.settings.batch_size - sum(shares)
        count = self._whole_rounds(own)
        columns = [np.resize(order, (count, own))]
        for start, size, share in zip(accumulate(self.sizes), self.sizes[1:], shares, strict=False):
            passes = [random.permutation(size) for _ in range(-(-count * share // size))]
            columns.append(start + np.concatenate(passes)[: count * share].reshape(count, share))
        return np.hstack(columns).ravel()

    def _whole_rounds(self, rows: int) -> int:
        """The batches that cover `data` at this many rows each, rounded up so that every process gets as many."""
        return -(-self.sizes[0] // (rows * self.world)) * self.world
