"""Opens data for a detector or a segmenter: a folder, a list that picks from one, or a COCO file."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deploykit.common.core.classes import Classes, LabelKind
from deploykit.common.datasets.coco import Coco, is_coco
from deploykit.common.datasets.listed_files import dataset_folder, find_files
from deploykit.common.datasets.mask_search import find_masks
from deploykit.common.datasets.masks import read_masks
from deploykit.common.datasets.pairing import speaks_of_labels
from deploykit.common.datasets.tables import MEDIA_NAME, Table, read_table
from deploykit.common.datasets.voc import find_voc, voc_boxes
from deploykit.errors import UsageError, join_first, quoted

log = logging.getLogger(__name__)

_FILE_OF_KIND = {"mask": "mask", "boxes": "XML file"}


def open_annotated(path: Path, classes: Classes | None, kind: LabelKind) -> tuple[list[Path], Any] | None:
    """Returns the photos and their labels, if any. Returns None for a folder that holds neither boxes nor masks."""
    if path.is_dir():
        return _open_folder(path, classes, kind)
    if is_coco(path):
        coco = Coco(path)
        if classes and kind == "mask":
            log.warning("Masks are not read from COCO's polygons, so %s is unlabelled; save them as PNG.", path)
        return coco.files(), coco.boxes(classes) if classes and kind == "boxes" else None

    return _open_list(read_table(path, clips=False), classes, kind)


def _open_folder(root: Path, classes: Classes | None, kind: LabelKind) -> tuple[list[Path], Any] | None:
    found = find_masks(root)
    label_files, orphans = find_voc(root, found.photos) if kind == "boxes" else (found.masks, found.orphans)
    if classes and orphans:
        raise UsageError(
            f"{root} has no image for {join_first(orphans, 3)}; give each the name of its image, or remove it."
        )
    if label_files and (classes or kind == "boxes"):
        if unlabelled := [photo.relative_to(root) for photo in found.photos if photo not in label_files]:
            message = "%d images of %s have no %s, and are left out: %s."
            log.warning(message, len(unlabelled), root, _FILE_OF_KIND[kind], join_first(unlabelled))
        return list(label_files), _labels(label_files, root, classes, kind) if classes else None
    if classes and (unread := [entry for entry in root.iterdir() if speaks_of_labels(entry.name) or is_coco(entry)]):
        log.warning("No labels were read from %s, so %s is unlabelled.", join_first(sorted(unread), 2), root)
    return (found.photos, None) if found.masks or found.orphans else None


def _open_list(table: Table, classes: Classes | None, kind: LabelKind) -> tuple[list[Path], Any]:
    """Each label is the mask that its line names, or else the file that the dataset's folder pairs with the photo."""
    photos, root = list(dict.fromkeys(table.files())), dataset_folder(table.path)
    if classes is None:
        return photos, None
    names = [row.cell(table.path_column + 1) for row in table.rows]
    label_files = {}
    if kind == "mask" and any(map(MEDIA_NAME.search, names)):
        rows = zip(table.files(), find_files(names, table.path), names, strict=True)
        label_files = {photo: mask for photo, mask, name in rows if name}
    elif any(photo.absolute().is_relative_to(root.absolute()) for photo in photos):
        found = find_masks(root)
        paired = found.masks if kind == "mask" else find_voc(root, found.photos)[0]
        by_path = {os.path.normpath(photo.absolute()): file for photo, file in paired.items()}
        label_files = {
            photo: by_path[key] for photo in photos if (key := os.path.normpath(photo.absolute())) in by_path
        }
    if not label_files:
        return photos, None
    if row := next((row for row in table.rows if row.file not in label_files), None):
        raise UsageError(
            f"{table.where(row)}: {quoted(row.line.text)} lacks its image or its {_FILE_OF_KIND[kind]}; add it, or "
            "remove the line."
        )
    return photos, _labels(label_files, root, classes, kind)


def _labels(label_files: Mapping[Path, Path], root: Path, classes: Classes, kind: LabelKind) -> Any:
    return read_masks(label_files, root, classes) if kind == "mask" else voc_boxes(label_files, classes)
