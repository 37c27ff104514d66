"""Opens a DATA argument: a folder, a list or COCO file, a public dataset's name, or an `.npz` or HDF5 file."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from deploykit.common.core.classes import Classes, LabelKind
from deploykit.common.core.filetypes import PHOTO_SUFFIXES
from deploykit.common.core.inputs import Pixels
from deploykit.common.datasets.annotated import open_annotated
from deploykit.common.datasets.arrays import ARRAY_SUFFIXES, array_classes, array_names, array_tags, open_arrays
from deploykit.common.datasets.coco import Coco, is_coco
from deploykit.common.datasets.folders import walk
from deploykit.common.datasets.labels import ClassIndex, tag_matrix
from deploykit.common.datasets.listed_files import dataset_folder
from deploykit.common.datasets.lists import read_list, read_list_names
from deploykit.common.datasets.mask_search import find_masks
from deploykit.common.datasets.masks import mask_names
from deploykit.common.datasets.named import is_named, open_named
from deploykit.common.datasets.tables import read_table
from deploykit.common.datasets.tag_lists import mark_columns, read_tag_list
from deploykit.common.datasets.voc import find_voc, voc_names
from deploykit.common.host.textfiles import as_text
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
    """The label of every row of `store`, or None if the data has no labels.

    Classes and identities are a list of indices. Tags are a uint8 matrix of 0 and 1, of shape (inputs, classes).
    Boxes and masks are a list of `TrueBoxes` or of `TrueMask`.
    """
    label_names: Sequence[str] = ()
    """The name of each identity. It is empty for the other kinds, whose names are the model's."""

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

    @property
    def has_one_class_each(self) -> bool:
        return self.all_labels is not None and isinstance(self.all_labels[0], Integral)

    def subset(self, positions: Iterable[int]) -> "Dataset":
        return replace(self, rows=[self.rows[position] for position in positions])


def open_dataset(path: Path, classes: Classes | None, clips: bool = False, kind: LabelKind = "class") -> Dataset:
    """Lists the inputs at `path` and their labels, without decoding any.

    Args:
        path: A folder, a list file, a COCO file, an `.npz` or HDF5 file, or a name such as `cifar10:train`.
        classes: The model's classes. Labels become indices into them, and are not read without them.
        clips: Whether the model takes clips, in which case a folder of numbered frames is one input.
        kind: Whether an input has one class, tags, an identity, boxes or a mask. Identities are numbered in the
            sorted order of their names, whatever `classes` holds. With tags, a file that a list repeats is one input.

    Raises:
        UsageError: The data is missing, empty or malformed, or a label names no class of the model.
    """
    store: Any
    if kind in ("boxes", "mask"):
        store, labels = _open_annotated(path, classes, kind)
    elif path.is_dir():
        store, labels = _open_folder(path, classes, clips, kind)
    elif is_named(path):
        store, labels = _open_public_dataset(path, classes, kind)
    elif not path.exists():
        raise UsageError(f"There is no data at {path}; give a folder, a list file, or an .npz or HDF5 file.")
    elif path.suffix.lower() in ARRAY_SUFFIXES:
        store, labels = _open_array_file(path, classes, kind)
    else:
        store, labels = _open_list(path, classes, clips, kind)
    if not len(store):
        raise UsageError(f"{path} holds no photos or videos.")
    if clips and _holds_only_photos(store):
        log.warning("The model takes clips, and %s holds only photos, so it sees no motion.", path)
    return labelled_dataset(path, store, len(store), labels, kind)


def how_to_label(kind: LabelKind) -> str:
    """Advice for data on disk that lacks labels of this kind."""
    if kind == "boxes":
        return "give a COCO JSON file, or VOC's XML files with their images"
    if kind == "mask":
        return "give a folder in which each image has a mask of its name, as in `images` and `masks`"
    return "sort the files into class folders, or list them as `path label`"


def labelled_dataset(path: Path, store: Any, count: int, labels: Any, kind: LabelKind) -> Dataset:
    """Selects all `count` rows of a store. Identities, which come as names, are numbered here."""
    if kind == "identity" and labels is not None:
        numbers = {name: number for number, name in enumerate(sorted(set(labels)))}
        return Dataset(path, store, range(count), [numbers[name] for name in labels], tuple(numbers))
    return Dataset(path, store, range(count), labels)


def tag_names(path: Path) -> tuple[str, ...] | None:
    """Returns the class names that the data declares: a one-hot table's header, or COCO's categories by id.

    Returns None for any other data, also if it cannot be read; `open_dataset` then says why.
    """
    try:
        if not path.is_file() or path.suffix.lower() in ARRAY_SUFFIXES:
            return None
        if is_coco(path):
            return tuple(Coco(path).categories().values()) or None
        table = read_table(path, clips=True)
        return tuple(table.header[column] for column in mark_columns(table)) or None
    except (UsageError, OSError):
        return None


def declared_names(path: Path) -> tuple[str, ...] | None:
    """Like `tag_names`, for data with boxes or masks: COCO's categories, VOC's objects, or a `classes.txt`."""
    try:
        if path.is_file() and is_coco(path):
            return tag_names(path)
        if not path.exists() or path.suffix.lower() in ARRAY_SUFFIXES:
            return None
        root = path if path.is_dir() else dataset_folder(path)
        found = find_masks(root)
        if found.masks and (names := mask_names(root)):
            return tuple(names.values())
        xml_files = find_voc(root, found.photos)[0]
        return voc_names(xml_files.values()) or None
    except (UsageError, OSError):
        return None


def _open_annotated(path: Path, classes: Classes | None, kind: LabelKind) -> tuple[Any, Any]:
    """Data of any other form has neither boxes nor masks, so it gives its images alone."""
    is_files = path.is_dir() or (path.exists() and path.suffix.lower() not in ARRAY_SUFFIXES)
    return (is_files and open_annotated(path, classes, kind)) or (open_dataset(path, None).store, None)


def _holds_only_photos(store: Any) -> bool:
    if isinstance(store, list):
        return all(file.suffix.lower() in PHOTO_SUFFIXES for file in store)
    return bool(store.ndim < 5)  # clips are NTHWC


def _open_folder(root: Path, classes: Classes | None, clips: bool, kind: LabelKind) -> tuple[list[Path], Any]:
    """Labels each file by its top folder under `root`. The labels are None if there are no class folders."""
    files = list(walk(root, clips))
    if classes is None:
        return files, None
    loose = [file for file in files if file == root or (file.parent == root and not file.is_dir())]
    if len(loose) == len(files):
        return files, None
    if loose:
        raise UsageError(f"{loose[0]} lies beside the class folders of {root}; move it into its class or away.")
    names = [as_text(file.relative_to(root).parts[0]) for file in files]
    return files, _labels_of_folders(names, sorted(set(names)), root, classes, kind)


def _open_public_dataset(name: Path, classes: Classes | None, kind: LabelKind) -> tuple[Any, Any]:
    store, own_labels, class_names = open_named(name)
    if classes is None:
        return store, None
    return store, _labels_of_folders([class_names[label] for label in own_labels], class_names, name, classes, kind)


def _labels_of_folders(names: list[str], folders: list[str], root: Path, classes: Classes, kind: LabelKind) -> Any:
    if kind == "identity":
        return names
    indices = ClassIndex(classes).of_folders(folders, root)
    if kind == "tags":
        return tag_matrix([[indices[name]] for name in names], classes)
    return [indices[name] for name in names]


def _open_array_file(path: Path, classes: Classes | None, kind: LabelKind) -> tuple[Any, Any]:
    images, labels = open_arrays(path)
    if classes is None or labels is None:
        return images, None
    if kind == "identity":
        return images, array_names(labels, len(images), path)
    if kind == "tags":
        return images, array_tags(labels, len(images), path, classes)
    return images, array_classes(labels, len(images), path, classes)


def _open_list(path: Path, classes: Classes | None, clips: bool, kind: LabelKind) -> tuple[list[Path], Any]:
    if kind == "identity" and classes is not None:
        return read_list_names(path, clips)
    if kind != "tags":
        return read_list(path, classes, clips)
    if is_coco(path):
        coco = Coco(path)
        files = coco.files()
        tags = None if classes is None else coco.tags(classes)
    else:
        files, tags = read_tag_list(path, classes, clips)
    if classes is None or tags is None:
        return files, None
    return files, tag_matrix(tags, classes)
