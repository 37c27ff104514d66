"""What datasets and training may ask of a kind of label, and what the kinds with a file for each photo share."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.classes import Classes
from deploykit.common.core.geometry import Framing
from deploykit.common.datasets.coco import Coco, is_coco
from deploykit.common.datasets.folders import walk
from deploykit.common.datasets.listed_files import dataset_folder
from deploykit.common.datasets.pairing import Pairs, speaks_of_labels
from deploykit.common.datasets.tables import Table, read_table
from deploykit.common.datasets.yolo import DataYaml
from deploykit.common.host.textfiles import as_text
from deploykit.errors import UsageError, join_first, quoted

log = logging.getLogger(__name__)

LabelledFiles: TypeAlias = tuple[list[Path], Any]
"""Files, and the label of each. The labels are None if the data has none, or if no classes were given."""

Shape: TypeAlias = Literal["boxes", "mask", "points"]
"""What augmentation can move, in pixels of the upright image: corners of (n, 4), a map, or x and y of (n, 2)."""


class LabelKind:
    """Reads one kind of label, and prepares it for training.

    Each `from_` method gives the label of every input of one form of data, or None if that form holds none.
    """

    name: str
    """What messages call these labels."""
    advice = "sort the files into class folders, or list them as `path label`"
    """How to label data on disk."""
    is_one_class = False
    """Whether a label is one index, by which splits and samplers can stratify."""
    shapes: tuple[Shape, ...] = ()
    """What a label holds that must move with the pixels."""

    def read_folder(self, root: Path, classes: Classes | None, clips: bool) -> LabelledFiles:
        """Lists the inputs under `root`, and labels each by its top folder."""
        files = list(walk(root, clips))
        loose = [file for file in files if file == root or (file.parent == root and not file.is_dir())]
        if classes is None or len(loose) == len(files):
            return files, None
        if loose:
            raise UsageError(f"{loose[0]} lies beside the class folders of {root}; move it into its class or away.")
        names = [as_text(file.relative_to(root).parts[0]) for file in files]
        return files, self.from_folders(names, sorted(set(names)), root, classes)

    def read_list(self, path: Path, classes: Classes | None, clips: bool = False) -> LabelledFiles:
        """Lists the inputs of a list or a COCO file, with their labels."""
        if not is_coco(path):
            return self.read_rows(read_table(path, clips), classes)
        coco = Coco(path)
        return coco.files, self.from_coco(coco, classes) if classes and coco.has_annotations else None

    def read_rows(self, table: Table, classes: Classes | None) -> LabelledFiles:
        """Makes an input of each row of a list."""
        return table.files(), self.from_table(table, classes) if classes and table.has_labels else None

    def from_folders(self, names: list[str], folders: list[str], root: Path, classes: Classes) -> Any:
        """Reads the `names` of the inputs' class folders. `folders` has each name once, in the data's own order."""

    def from_table(self, table: Table, classes: Classes) -> Any:
        """Reads the cells beside the paths of a list."""

    def from_coco(self, coco: Coco, classes: Classes) -> Any:
        """Reads a COCO file's annotations."""

    def from_yolo(self, photos: list[Path], described: DataYaml, classes: Classes) -> Any:
        """Reads the label files of a split of YOLO's `data.yaml`."""
        log.warning("YOLO's labels are read only as boxes, and not as %s, so %s has none.", self.name, described.path)

    def from_array(self, labels: NDArray[Any], path: Path, classes: Classes) -> Any:
        """Reads an array that has a row for each input. That of an HDF5 file is read only by `np.asarray`."""

    def from_python(self, labels: list[Any], name: Path, classes: Classes) -> Any:
        """Reads the plain values that a Dataset or another Python object gave."""
        try:
            array = np.asarray(labels)
        except ValueError:
            raise UsageError(
                f"The labels of {name} differ in length; give each input as many values, or for tags a list of names."
            ) from None
        return self.from_array(array, name, classes)

    def numbered(self, labels: Any) -> tuple[Any, tuple[str, ...]]:
        """Returns the labels as a dataset keeps them, and their names where those are not the model's."""
        return labels, ()

    def has_class(self, label: Any, index: int) -> bool:
        """Tells whether `train.only_class` keeps an input."""
        raise UsageError(f"train.only_class goes by classes or tags, and not by {self.name}; leave it out.")

    def balanced_weights(self, labels: list[Any], count: int) -> NDArray[np.float64]:
        """Returns the factors on the loss that make `count` classes count alike."""
        raise UsageError(f"train.class_weights cannot balance {self.name}; leave it out.")

    def check_learnable(self, labels: Any, path: Path) -> None:
        """Raises UsageError if training must not rely on how these labels were read."""

    def shapes_of(self, label: Any) -> dict[Shape, NDArray[Any]]:
        """Returns an array for each of `shapes`."""
        return {}

    def moved(self, label: Any, shapes: dict[Shape, NDArray[Any]]) -> Any:
        """Returns the label with the shapes that an augmentation made of `shapes_of`."""
        return label

    def targets(self, labels: Sequence[Any], framings: Sequence[Framing]) -> NDArray[Any]:
        """Stacks a batch's labels as the task's loss takes them. `framings` take any `shapes` into the input."""
        return np.array(labels, np.int64)


class FileForEachPhoto(LabelKind, ABC):
    """Reads a folder of photos and their label files, or a list that picks from such a folder."""

    file_name: str
    """What messages call one label file."""
    always_leaves_out = False
    """Whether a photo without a label file is left out even where no labels are read."""

    @abstractmethod
    def find(self, root: Path) -> Pairs:
        """Pairs the photos under `root` with their label files."""

    @abstractmethod
    def from_files(self, files: Mapping[Path, Path], root: Path, classes: Classes) -> Any:
        """Reads the label file of each photo."""

    def listed(self, table: Table) -> dict[Path, Path]:
        """Returns the label file of each listed photo that has one, as the dataset's folder pairs them."""
        root = dataset_folder(table.path)
        if not any(photo.absolute().is_relative_to(root.absolute()) for photo in table.files()):
            return {}
        paired = {os.path.normpath(photo.absolute()): file for photo, file in self.find(root).files.items()}
        return {photo: file for photo in table.files() if (file := paired.get(os.path.normpath(photo.absolute())))}

    def read_folder(self, root: Path, classes: Classes | None, clips: bool) -> LabelledFiles:
        photos, files, orphans, has_masks = self.find(root)
        if classes and orphans:
            raise UsageError(
                f"{root} has no image for {join_first(orphans, 3)}; give each the name of its image, or remove it."
            )
        if files and (classes or self.always_leaves_out):
            if unlabelled := [photo.relative_to(root) for photo in photos if photo not in files]:
                message = "%d images of %s have no %s, and are left out: %s."
                log.warning(message, len(unlabelled), root, self.file_name, join_first(unlabelled))
            return list(files), self.from_files(files, root, classes) if classes else None
        if classes and (unread := [each for each in root.iterdir() if speaks_of_labels(each.name) or is_coco(each)]):
            log.warning("No labels were read from %s, so %s is unlabelled.", join_first(sorted(unread), 2), root)
        return (photos, None) if has_masks else super().read_folder(root, None, clips)

    def read_rows(self, table: Table, classes: Classes | None) -> LabelledFiles:
        if not (classes and (files := self.listed(table))):
            return list(dict.fromkeys(table.files())), None
        if row := next((row for row in table.rows if row.file not in files), None):
            raise UsageError(
                f"{table.where(row)}: {quoted(row.line.text)} lacks its image or its {self.file_name}; add it, or "
                "remove the line."
            )
        return list(files), self.from_files(files, dataset_folder(table.path), classes)

    def from_python(self, labels: list[Any], name: Path, classes: Classes) -> Any:
        raise UsageError(f"Boxes and masks are not read from Python objects, so in place of {name}, {self.advice}.")
