"""DATA: a folder, a list file, or arrays in an `.npz` or HDF5 file."""

import logging
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.core.classes import Classes
from deploykit.core.filetypes import PHOTO_SUFFIXES
from deploykit.core.inputs import Pixels
from deploykit.datasets.folders import walk
from deploykit.datasets.labels import ClassIndex
from deploykit.datasets.lists import read_list
from deploykit.datasets.named import is_named, open_named
from deploykit.errors import UsageError, first_line
from deploykit.host.memory import memory_bytes
from deploykit.host.textfiles import as_text

log = logging.getLogger(__name__)

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")


@dataclass(frozen=True)
class Dataset:
    """A selection of rows from a list of files or from an array of images."""

    path: Path
    store: Any
    rows: Sequence[int]
    all_labels: Sequence[int] | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> Path | Pixels:
        item: Path | Pixels = self.store[self.rows[position]]
        return item

    def __iter__(self) -> Iterator[Path | Pixels]:
        return (self[position] for position in range(len(self)))

    @property
    def labels(self) -> list[int] | None:
        return None if self.all_labels is None else [self.all_labels[row] for row in self.rows]

    def subset(self, positions: Iterable[int]) -> "Dataset":
        return replace(self, rows=[self.rows[position] for position in positions])


def open_dataset(path: Path, classes: Classes | None, clips: bool = False) -> Dataset:
    """Labels become indices into `classes`, and are not read without them. `clips` is for a model that takes clips."""
    store: Any
    if path.is_dir():
        store = list(walk(path, clips))
        labels = _folder_labels(path, store, classes) if classes else None
    elif is_named(path):
        store, own, names = open_named(path)
        indices = ClassIndex(classes).of_folders(names, path) if classes else None
        labels = [indices[names[label]] for label in own] if indices else None
    elif not path.exists():
        raise UsageError(f"There is no data at {path}; give a folder, a list file, or an .npz or HDF5 file.")
    elif path.suffix.lower() in (".npz", *_HDF5_SUFFIXES):
        store, labels = _open_arrays(path, classes)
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
    return bool(store.ndim < 5)


def _folder_labels(root: Path, files: list[Path], classes: Classes) -> list[int] | None:
    loose = [file for file in files if file == root or (file.parent == root and not file.is_dir())]
    if len(loose) == len(files):
        return None
    if loose:
        raise UsageError(f"{loose[0]} lies beside the class folders of {root}; move it into its class or away.")
    names = [as_text(file.relative_to(root).parts[0]) for file in files]
    indices = ClassIndex(classes).of_folders(sorted(set(names)), root)
    return [indices[name] for name in names]


def _open_arrays(path: Path, classes: Classes | None) -> tuple[Any, list[int] | None]:
    try:
        if path.suffix.lower() in _HDF5_SUFFIXES:
            import h5py

            arrays = h5py.File(path)  # stays open: images are read as they are needed
        else:
            with np.load(path) as archive:
                if sum(entry.file_size for entry in archive.zip.infolist()) > (memory_bytes() or math.inf):
                    raise MemoryError
                arrays = {key: archive[key] if key in ("images", "labels") else None for key in archive}
    except MemoryError:
        raise UsageError(f"{path} does not fit in memory; save it as HDF5, which is read row by row.") from None
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}.") from error
    if "images" not in arrays:
        raise UsageError(f"{path} has no array named 'images'; it has {', '.join(arrays) or 'none'}.")
    images = arrays["images"]
    if images.dtype != np.uint8 or not (images.ndim == 3 or (images.ndim in (4, 5) and images.shape[-1] in (1, 3, 4))):
        raise UsageError(f"The images of {path} are {images.dtype} of shape {images.shape}; save uint8 NHWC, or NTHWC.")
    if classes is None or "labels" not in arrays:
        return images, None
    labels = np.asarray(arrays["labels"])
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise UsageError(f"{path} has {len(images)} images but labels of shape {labels.shape}; give one for each.")
    index = ClassIndex(classes)
    texts = labels.ravel().astype(str)
    return images, [index.of(text, f"{path}, row {row}") for row, text in enumerate(texts.tolist())]
