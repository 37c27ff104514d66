"""What the kinds share that say where things are, in a file of labels for each photo."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.coco import is_coco
from deploykit.common.datasets.kinds.base import LabelKind, LabelledFiles
from deploykit.common.datasets.listed_files import dataset_folder
from deploykit.common.datasets.pairing import Pairs, speaks_of_labels
from deploykit.common.datasets.tables import Table
from deploykit.errors import UsageError, join_first, quoted

log = logging.getLogger(__name__)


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
