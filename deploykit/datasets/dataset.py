"""Opens a DATA argument: a folder, a list file, a public dataset's name, or arrays in an `.npz` or HDF5 file."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deploykit.core.classes import Classes
from deploykit.core.filetypes import PHOTO_SUFFIXES
from deploykit.core.inputs import Pixels
from deploykit.datasets.arrays import ARRAY_SUFFIXES, open_arrays
from deploykit.datasets.folders import walk
from deploykit.datasets.labels import ClassIndex
from deploykit.datasets.lists import read_list
from deploykit.datasets.named import is_named, open_named
from deploykit.errors import UsageError
from deploykit.host.textfiles import as_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """A selection of rows from a list of files or from an array of images."""

    path: Path
    store: Any
    """Every input at `path`, as a list of files or as an array of images."""
    rows: Sequence[int]
    """The rows of `store` that are selected, in order."""
    all_labels: Sequence[int] | None
    """The class index of every row of `store`, or None if the data has no labels."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> Path | Pixels:
        item: Path | Pixels = self.store[self.rows[position]]
        return item

    def __iter__(self) -> Iterator[Path | Pixels]:
        return (self[position] for position in range(len(self)))

    @property
    def labels(self) -> list[int] | None:
        if self.all_labels is None:
            return None
        return [self.all_labels[row] for row in self.rows]

    def subset(self, positions: Iterable[int]) -> "Dataset":
        return replace(self, rows=[self.rows[position] for position in positions])


def open_dataset(path: Path, classes: Classes | None, clips: bool = False) -> Dataset:
    """Lists the inputs at `path` and their labels, without decoding any.

    Args:
        path: A folder, a list file, an `.npz` or HDF5 file, or a name such as `cifar10:train`.
        classes: The model's classes. Labels become indices into them, and are not read without them.
        clips: Whether the model takes clips, in which case a folder of numbered frames is one input.

    Raises:
        UsageError: The data is missing, empty or malformed, or a label names no class of the model.
    """
    store: Any
    if path.is_dir():
        store = list(walk(path, clips))
        labels = _folder_labels(path, store, classes) if classes else None
    elif is_named(path):
        store, labels = _open_public_dataset(path, classes)
    elif not path.exists():
        raise UsageError(f"There is no data at {path}; give a folder, a list file, or an .npz or HDF5 file.")
    elif path.suffix.lower() in ARRAY_SUFFIXES:
        store, labels = open_arrays(path, classes)
    else:
        store, labels = read_list(path, classes, clips)
    if not len(store):
        raise UsageError(f"{path} holds no photos or videos.")
    if clips and _holds_only_photos(store):
        log.warning("The model takes clips, and %s holds only photos, so it sees no motion.", path)
    return Dataset(path, store, range(len(store)), labels)


def _holds_only_photos(store: Any) -> bool:
    if isinstance(store, list):
        return all(file.suffix.lower() in PHOTO_SUFFIXES for file in store)
    return bool(store.ndim < 5)  # clips are NTHWC


def _folder_labels(root: Path, files: list[Path], classes: Classes) -> list[int] | None:
    """Labels each file by its top folder under `root`. Returns None if there are no class folders."""
    loose = [file for file in files if file == root or (file.parent == root and not file.is_dir())]
    if len(loose) == len(files):
        return None
    if loose:
        raise UsageError(f"{loose[0]} lies beside the class folders of {root}; move it into its class or away.")
    names = [as_text(file.relative_to(root).parts[0]) for file in files]
    indices = ClassIndex(classes).of_folders(sorted(set(names)), root)
    return [indices[name] for name in names]


def _open_public_dataset(name: Path, classes: Classes | None) -> tuple[Any, list[int] | None]:
    store, own_labels, class_names = open_named(name)
    if not classes:
        return store, None
    indices = ClassIndex(classes).of_folders(class_names, name)
    return store, [indices[class_names[label]] for label in own_labels]
