"""Opens a DATA argument: a folder, a list, a COCO or YOLO file, a public dataset's name, or an `.npz` or HDF5 file."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from deploykit.common.core.classes import Classes
from deploykit.common.core.filetypes import PHOTO_SUFFIXES
from deploykit.common.core.inputs import Pixels
from deploykit.common.datasets.arrays import ARRAY_SUFFIXES, open_arrays
from deploykit.common.datasets.coco import Coco, is_coco
from deploykit.common.datasets.kinds.base import LabelKind
from deploykit.common.datasets.kinds.masks import mask_names
from deploykit.common.datasets.kinds.numbers import value_names
from deploykit.common.datasets.kinds.registry import LABEL_KINDS
from deploykit.common.datasets.kinds.tags import mark_columns
from deploykit.common.datasets.listed_files import dataset_folder
from deploykit.common.datasets.named import is_named, open_named
from deploykit.common.datasets.pairing import find_voc
from deploykit.common.datasets.tables import read_table
from deploykit.common.datasets.voc import voc_names
from deploykit.common.datasets.yolo import nearest_yaml, yaml_and_split
from deploykit.errors import UsageError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """A selection of rows from a list of files or from an array of images."""

    path: Path
    store: Any
    """Every input at `path`, as a list of files or as an array of images."""
    rows: Sequence[int]
    """The rows of `store` that are selected, in order."""
    all_labels: Any
    """The label of every row of `store`, in the form that `kind` gives it, or None if the data has no labels."""
    label_names: Sequence[str] = ()
    """The name of each identity. It is empty for the other kinds, whose names are the model's."""
    kind: LabelKind = LABEL_KINDS["class"]

    @classmethod
    def whole(cls, path: Path, store: Any, labels: Any, kind: LabelKind) -> Self:
        """Selects all rows of a store."""
        labels, names = (None, ()) if labels is None else kind.numbered(labels)
        return cls(path, store, range(len(store)), labels, names, kind)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> Path | Pixels:
        item: Path | Pixels = self.store[self.rows[position]]
        return item

    def __iter__(self) -> Iterator[Path | Pixels]:
        return (self[position] for position in range(len(self)))

    @property
    def labels(self) -> list[Any] | None:
        if self.all_labels is None:
            return None
        return [self.all_labels[row] for row in self.rows]

    def name_of(self, position: int) -> str:
        """Names an input without the folders above the data."""
        source = self[position]
        if not isinstance(source, Path):
            return f"row {self.rows[position]}"
        root = self.path if self.path.is_dir() else self.path.parent
        return source.relative_to(root).as_posix() if source.is_relative_to(root) else source.name

    def subset(self, positions: Iterable[int]) -> "Dataset":
        return replace(self, rows=[self.rows[position] for position in positions])


def open_dataset(
    path: Path, classes: Classes | None, clips: bool = False, kind: str = "class", split: str = "val"
) -> Dataset:
    """Lists the inputs at `path` and their labels, without decoding any.

    Args:
        classes: The model's classes. Labels become indices into them, and are not read without them.
        clips: Whether the model takes clips, in which case a folder of numbered frames is one input.
        kind: The kind of label, by its name in `LABEL_KINDS`.
        split: The part of a YOLO dataset to take, unless `path` names one.

    Raises:
        UsageError: The data is missing, empty or malformed, or a label names no class of the model.
    """
    reader = LABEL_KINDS[kind]
    store: Any
    is_yolo_root = kind == "boxes" and (path / "data.yaml").is_file()
    if yolo := yaml_and_split(path / "data.yaml" if is_yolo_root else path, split):
        described, split = yolo
        store = described.photos(split)
        labels = reader.from_yolo(store, described, classes) if classes else None
    elif path.is_dir():
        store, labels = reader.read_folder(path, classes, clips)
    elif is_named(path):
        store, indices, names = open_named(path)
        labels = reader.from_folders([names[index] for index in indices], names, path, classes) if classes else None
    elif not path.exists():
        raise UsageError(f"There is no data at {path}; give a folder, a list file, or an .npz or HDF5 file.")
    elif path.suffix.lower() in ARRAY_SUFFIXES:
        store, array = open_arrays(path, with_labels=classes is not None)
        labels = reader.from_array(array, path, classes) if classes and array is not None else None
    else:
        store, labels = reader.read_list(path, classes, clips)
    if not len(store):
        raise UsageError(f"{path} holds no photos or videos.")
    if clips and _holds_only_photos(store):
        log.warning("The model takes clips, and %s holds only photos, so it sees no motion.", path)
    return Dataset.whole(path, store, labels, reader)


def tag_names(path: Path) -> tuple[str, ...] | None:
    """Returns the class names that the data declares: a one-hot table's header, or COCO's categories by id.

    Returns None for any other data, also if it cannot be read; `open_dataset` then says why.
    """
    with suppress(UsageError, OSError):
        if path.is_file() and is_coco(path):
            return tuple(Coco(path).categories.values()) or None
        if path.is_file() and path.suffix.lower() not in ARRAY_SUFFIXES:
            table = read_table(path, clips=True)
            return tuple(table.header[column] for column in mark_columns(table)) or None
    return None


def column_names(path: Path) -> tuple[str, ...] | None:
    """Returns the headings of a table of numbers, and None for any other data."""
    with suppress(UsageError, OSError):
        if path.is_file() and not is_coco(path) and path.suffix.lower() not in ARRAY_SUFFIXES:
            return value_names(read_table(path, clips=True))
    return None


def declared_names(path: Path) -> tuple[str, ...] | None:
    """Returns the class names of data with boxes or masks: those of COCO, YOLO or VOC, or a `classes.txt`."""
    with suppress(UsageError, OSError):
        if path.is_file() and is_coco(path):
            return tag_names(path)
        if yolo := yaml_and_split(path, "val"):
            return tuple(yolo[0].names.values())
        if path.exists() and path.suffix.lower() not in ARRAY_SUFFIXES:
            root = path if path.is_dir() else dataset_folder(path)
            found = find_voc(root)
            if names := (found.has_masks and tuple(mask_names(root).values())) or voc_names(found.files.values()):
                return names
            if described := nearest_yaml(root):
                return tuple(described.names.values())
    return None


def _holds_only_photos(store: Any) -> bool:
    if isinstance(store, list):
        return all(file.suffix.lower() in PHOTO_SUFFIXES for file in store)
    return bool(store.ndim < 5)  # clips are NTHWC
