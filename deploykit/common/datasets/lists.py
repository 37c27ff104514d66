"""Reads a list in which each input has one label: `path label` lines, or a COCO file with one category an image."""

import logging
from collections.abc import Sequence, Set
from pathlib import Path

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.coco import Coco, is_coco
from deploykit.common.datasets.labels import ClassIndex, multilabel_advice
from deploykit.common.datasets.tables import Table, read_table
from deploykit.common.datasets.tag_cells import tag_words
from deploykit.errors import UsageError, quoted

log = logging.getLogger(__name__)

_LABEL_HEADINGS = ("label", "class", "target", "classindex", "classid", "labelid", "category", "classname")


def read_list(path: Path, classes: Classes | None, clips: bool = False) -> tuple[list[Path], list[int] | None]:
    """Returns the files of a list, and the class of each. These are None without `classes`, and for paths alone.

    Raises:
        UsageError: A line names no photo or video, or its label is missing or unknown.
    """
    if is_coco(path):
        coco = Coco(path)
        files = coco.files()
        tags = None if classes is None else coco.tags(classes)
        return files, None if tags is None else _only_labels(tags, files, path)
    table = read_table(path, clips)
    if classes is None or table.holds_only_paths():
        return table.files(), None
    index, labels = ClassIndex(classes), []
    for row, text in zip(table.rows, _label_texts(table), strict=True):
        if not index.matches(text) and sum(bool(index.matches(word[0])) for word in tag_words(text)) > 1:
            raise UsageError(
                f"{table.where(row)}: {quoted(text)} holds several tags; give one, or {multilabel_advice()}."
            )
        labels.append(index.of(text, table.where(row)))
    files = table.files()
    last_labels = dict(zip(files, labels, strict=True))
    if twice := next((file for file, label in zip(files, labels, strict=True) if last_labels[file] != label), None):
        log.warning("%s: %s has two labels; if both are meant, %s.", path, twice.name, multilabel_advice())
    return files, labels


def read_list_names(path: Path, clips: bool) -> tuple[list[Path], list[str] | None]:
    """Returns the files of a list, and their labels as they are written."""
    if is_coco(path):
        coco = Coco(path)
        files, annotated = coco.files(), coco.annotated()
        if annotated is None:
            return files, None
        names = coco.categories()
        return files, [names[key] for key in _only_labels(annotated, files, path)]
    table = read_table(path, clips)
    return table.files(), None if table.holds_only_paths() else _label_texts(table)


def _only_labels(tags: Sequence[Set[int]], files: list[Path], path: Path) -> list[int]:
    for file, own in zip(files, tags, strict=True):
        if len(own) != 1:
            raise UsageError(
                f"In {path}, {file.name} has {len(own)} categories; give it one, or {multilabel_advice()}."
            )
    return [min(own) for own in tags]


def _label_texts(table: Table) -> list[str]:
    """Several cells of words under one heading are one name that holds the separator, as `tench, Tinca tinca` does."""
    columns, texts = table.label_columns(_LABEL_HEADINGS), []
    has_several = sum(column < len(table.header) for column in columns) > 1
    for row in table.rows:
        cells = [cell for cell in row.filled(columns) if cell]
        if not cells:
            raise UsageError(
                f"{table.where(row)}: {quoted(row.line.text)} has no label; give it one, or {multilabel_advice()}."
            )
        if len(cells) > 1 and (has_several or any(cell[0].isdigit() for cell in cells)):
            raise UsageError(
                f"{table.where(row)}: several columns could be the label; head the right one `label`, "
                f"or {multilabel_advice()}."
            )
        texts.append(", ".join(cells))
    return texts
