"""Which inputs make up each batch. An epoch is a function of the seed and its number, so it can be replayed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from deploykit.common.config.training import TrainingSettings
from deploykit.errors import UsageError

Indices = NDArray[np.int64]


@dataclass
class Sampler:
    """Deals out each epoch's indices to the `world` processes of a run, which all have the same `seed`."""

    sizes: Sequence[int]
    """The length of each dataset. Indices run through them in order: `data` first, then those of `mix`."""
    labels: Sequence[int] | None
    """The class of each input of `data`."""
    settings: TrainingSettings
    seed: int
    rank: int
    world: int

    def __post_init__(self) -> None:
        sizes, labels, settings = self.sizes, self.labels, self.settings
        if settings.sampler != "random" and labels is None:
            raise UsageError(f"The {settings.sampler} sampler needs labelled data.")
        classes = np.asarray(labels[: sizes[0]] if labels else [], np.int64)
        self._members = [np.flatnonzero(classes == label) for label in np.unique(classes)]
        if settings.sampler == "pk" and len(self._members) < settings.classes_per_batch:
            raise UsageError(
                f"train.classes_per_batch exceeds the {len(self._members)} classes that the data has; lower it."
            )
        self.steps_per_epoch = len(self.batches(0))
        if not self.steps_per_epoch:
            raise UsageError(
                f"{sizes[0]} inputs do not fill one batch; lower train.batch_size, or use last_batch: fill."
            )

    def batches(self, epoch: int) -> list[Indices]:
        """Returns this process's batches. Every process gets as many, or one would wait for the others forever."""
        random = np.random.default_rng([self.seed, epoch])
        order = self._pk(random) if self.settings.sampler == "pk" else self._shuffled(random)
        if self.settings.mix:
            order = self._mixed(order, random)
        # A round is one batch for each process.
        round_size = self.settings.batch_size * self.world
        whole, rest = divmod(len(order), round_size)
        rounds = order[: whole * round_size].reshape(whole, self.world, self.settings.batch_size)
        batches = list(rounds[:, self.rank])
        if rest and self.settings.last_batch != "drop":
            # The epoch's first inputs are repeated to fill the last round, or else to give every process one input.
            least = round_size if self.settings.last_batch == "fill" else self.world
            repeated = np.resize(order, max(0, least - rest))
            last_round = np.concatenate([order[whole * round_size :], repeated])
            batches.append(np.array_split(last_round, self.world)[self.rank])
        return batches

    def _shuffled(self, random: np.random.Generator) -> Indices:
        if self.settings.sampler == "random":
            return random.permutation(self.sizes[0])
        # Each class is spread evenly over the epoch, so every stretch of it has the data's proportions.
        positions = np.empty(self.sizes[0])
        for members in self._members:
            positions[random.permutation(members)] = (np.arange(len(members)) + random.random()) / len(members)
        return np.argsort(positions)

    def _pk(self, random: np.random.Generator) -> Indices:
        """Draws P classes for each batch, and K inputs of each of those classes."""
        classes = self.settings.classes_per_batch
        each = self.settings.batch_size // classes
        sizes = np.array([len(members) for members in self._members])
        chances = sizes / sizes.sum() if self.settings.class_draw == "size" else None
        drawn = []
        for _ in range(self._whole_rounds(self.settings.batch_size)):
            for label in random.choice(len(sizes), classes, replace=False, p=chances):
                drawn.append(random.choice(self._members[label], each, replace=sizes[label] < each))
        return np.concatenate(drawn)

    def _mixed(self, order: Indices, random: np.random.Generator) -> Indices:
        """Gives each dataset of `mix` its rows in every batch.

        An epoch is one pass over `data`. The other datasets are reshuffled as often as that takes.
        """
        shares = [part.rows(self.settings.batch_size) for part in self.settings.mix]
        own = self.settings.batch_size - sum(shares)
        count = self._whole_rounds(own)
        columns = [np.resize(order, (count, own))]
        for start, size, share in zip(accumulate(self.sizes), self.sizes[1:], shares, strict=False):
            needed = count * share
            passes = [random.permutation(size) for _ in range(math.ceil(needed / size))]
            columns.append(start + np.concatenate(passes)[:needed].reshape(count, share))
        return np.hstack(columns).ravel()

    def _whole_rounds(self, rows: int) -> int:
        """Counts the batches that cover `data` at this many rows each, rounded up so that each process gets as many."""
        return math.ceil(self.sizes[0] / (rows * self.world)) * self.world
