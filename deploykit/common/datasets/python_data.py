"""Data that is given as a Python object. It is drawn once, so that every step sees the same pixels."""

import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from PIL import Image

from deploykit.common.core import tensors
from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.datasets.dataset import Dataset, open_dataset
from deploykit.common.datasets.kinds.registry import LABEL_KINDS
from deploykit.common.datasets.python_items import Item, can_be_indexed, is_images_and_labels, is_loader, items_of
from deploykit.common.host.progress import track
from deploykit.errors import UsageError, writing
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 64
_MAX_INPUTS_OF_UNKNOWN_LENGTH = 100_000


class Indexed(Protocol):
    """A map-style Dataset."""

    def __getitem__(self, index: Any, /) -> Any: ...


Data: TypeAlias = str | os.PathLike[str] | Iterable[Any] | Indexed
"""A path as on the command line, a Dataset, a DataLoader, a list, an array, or the pair `(images, labels)`."""


def name_of_data(data: object) -> Path:
    """Returns the path, or what stands for an object in messages and records, such as `<DataLoader>`."""
    if isinstance(data, str | os.PathLike):
        return Path(data)
    return Path(f"<{type(data).__name__}>")


class _Spooled(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    is_cropped: bool


class _Spool:
    """Keeps images in a temporary file, so that they take no memory. Add all, then read them from any thread."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.entries: list[Path | _Spooled] = []

    def add(self, source: Path | Pixels, is_cropped: bool = False) -> None:
        """Appends an input. `is_cropped` says that the pixels are already what the network is to see."""
        if isinstance(source, Path):
            self.entries.append(source)
            return
        self.entries.append(_Spooled(self.file.tell(), source.shape, is_cropped))
        with writing(tempfile.gettempdir(), "try again, or set TMPDIR to a larger disk"):
            self.file.write(source.tobytes())
            self.file.flush()


@dataclass(frozen=True)
class _SpoolStore:
    """A spool as the store of a `Dataset`, for the front ends of one model."""

    spool: _Spool
    spec: InputSpec
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.spool.entries)

    def __getitem__(self, row: int) -> Path | Pixels:
        entry = self.spool.entries[row]
        if isinstance(entry, Path):
            return entry
        pixels = np.array(np.memmap(self.spool.file, np.uint8, "r", entry.offset, entry.shape))
        return tensors.uncropped(pixels, self.spec, self.preprocessing) if entry.is_cropped else pixels


class PythonData:
    """Draws from the user's object when it is first opened.

    Args:
        keyword: The argument that `data` was given as.
        decode: Gives the upright RGB pixels of a PIL image.
        limit: How many inputs are enough: a seeded random choice where they can be indexed, and otherwise the first.
    """

    def __init__(
        self, data: Any, keyword: str, decode: Callable[[Image.Image, Preprocessing], Pixels], limit: int | None = None
    ) -> None:
        if isinstance(data, Mapping | bytes) or not (isinstance(data, Iterable) or can_be_indexed(data)):
            raise UsageError(
                f"{keyword} cannot be a {type(data).__name__}; give a path, a Dataset, a DataLoader, a list of "
                "paths or images, an array, or the pair (images, labels)."
            )
        self.name = name_of_data(data)
        self._data, self._keyword, self._decode, self._limit = data, keyword, decode, limit
        self._first: list[Item] = []
        self._rest: Iterator[Item] | None = None
        self._spool: _Spool | None = None
        self._labels: list[Any] = []

    def normalised_sample(self, clips: bool) -> list[tensors.Normalised]:
        """Returns the normalised images among the first inputs."""
        if self._rest is None:
            self._rest = self._items(clips)
            for item in islice(self._rest, _SAMPLE_SIZE):
                self._first.append(item)
                if isinstance(item.input, Image.Image) and not can_be_indexed(self._data):
                    break  # it is not decoded yet, and a generator may close or refill it when it goes on
        return [item.input for item in self._first if _is_normalised(item)]  # type: ignore[misc]

    def open(self, spec: InputSpec, preprocessing: Preprocessing, classes: Classes | None, kind: str) -> Dataset:
        """Returns the drawn inputs. As `open_dataset` does, it reads no labels without `classes`."""
        if self._spool is None:
            self._spool = self._draw(spec, preprocessing)
        reader, labels = LABEL_KINDS[kind], None
        missing = [row for row, label in enumerate(self._labels) if label is None]
        if classes and len(missing) < len(self._labels):
            if missing:
                raise UsageError(f"Input {missing[0]} of {self.name} has no label, unlike others; label all or none.")
            labels = reader.from_python(self._labels, self.name, classes)
        return Dataset.whole(self.name, _SpoolStore(self._spool, spec, preprocessing), labels, reader)

    def _items(self, clips: bool) -> Iterator[Item]:
        data = self._data
        if is_loader(data):
            return items_of(data, self._keyword, clips, batched=data.batch_sampler is not None)
        if is_images_and_labels(data):
            images, labels = data
            if len(images) != len(labels):
                raise UsageError(f"{self._keyword} has {len(images)} images and {len(labels)} labels.")
            elements: Iterable[Any] = ((images[row], labels[row]) for row in self._rows(len(images)))
        elif can_be_indexed(data):
            elements = (data[row] for row in self._rows(len(data)))
        else:
            elements = data
        return items_of(elements, self._keyword, clips, batched=False)

    def _rows(self, count: int) -> Iterable[int]:
        if self._limit is None or count <= self._limit:
            return range(count)
        log.info("Taking %d of the %d inputs of %s at random.", self._limit, count, self._keyword)
        return sorted(np.random.default_rng(0).choice(count, self._limit, replace=False).tolist())

    def _draw(self, spec: InputSpec, preprocessing: Preprocessing) -> _Spool:
        self._check_normalisation(spec, preprocessing)
        assert self._rest is not None
        limit = self._limit
        if limit is None and not hasattr(self._data, "__len__"):
            limit = _MAX_INPUTS_OF_UNKNOWN_LENGTH
        items, spool = chain(self._first, self._rest), _Spool()
        for item in track(islice(items, limit), f"Reading {self._keyword}", None):
            self._labels.append(item.label)
            if isinstance(item.input, Image.Image):
                spool.add(self._decode(item.input, preprocessing))
            elif isinstance(item.input, np.ndarray) and _is_normalised(item):
                if reason := tensors.wrong_shape(item.input, spec):
                    raise UsageError(f"{self._keyword} {reason}.")
                spool.add(tensors.denormalised(item.input, preprocessing), is_cropped=True)
            else:
                spool.add(item.input)
        if not self._labels:
            raise UsageError(f"{self._keyword} holds no inputs; if it is a generator, it may have been used up.")
        if next(items, None) is not None:
            self._say_that_there_is_more()
        self._rest = iter(())  # lets go of a DataLoader's workers
        return spool

    def _say_that_there_is_more(self) -> None:
        if self._limit is None:
            raise UsageError(
                f"{self._keyword} has no length and more than {_MAX_INPUTS_OF_UNKNOWN_LENGTH:,} inputs; "
                "cut it with itertools.islice, or give a Dataset."
            )
        is_shuffled = "Random" in type(getattr(self._data, "sampler", None)).__name__
        if is_shuffled:
            log.info("Taking the first %d inputs of %s.", self._limit, self._keyword)
        else:
            log.warning("Taking the first %d inputs of %s; if it is sorted, shuffle it.", self._limit, self._keyword)

    def _check_normalisation(self, spec: InputSpec, preprocessing: Preprocessing) -> None:
        sample = self.normalised_sample(clips=spec.frames is not None)
        if not sample or any(tensors.wrong_shape(image, spec) for image in sample):  # drawing them says so
            return
        if reason := tensors.wrong_normalisation(sample, preprocessing):
            raise UsageError(
                f"{self._keyword} {reason}; normalise it as the model's images are, or give uint8 pixels. "
                f"If the model was trained with these tensors, export it with their {flag('mean')} and {flag('std')}."
            )
        if reason := tensors.doubtful_normalisation(sample, preprocessing):
            log.warning("%s %s; check its mean and std.", self._keyword, reason)


def _is_normalised(item: Item) -> bool:
    return isinstance(item.input, np.ndarray) and item.input.dtype == np.float32


DataSource: TypeAlias = Path | PythonData


def open_source(
    source: DataSource,
    spec: InputSpec,
    preprocessing: Preprocessing,
    classes: Classes | None,
    kind: str,
    split: str = "val",
) -> Dataset:
    """Opens either kind of data for a model with this input. Without `classes`, no labels are read."""
    if isinstance(source, PythonData):
        return source.open(spec, preprocessing, classes, kind)
    return open_dataset(source, classes, spec.frames is not None, kind, split)
