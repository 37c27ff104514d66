"""Reads a list in which each input has one label: `path label` lines, or a COCO file with one category an image."""

import logging
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from deploykit.core.classes import Classes
from deploykit.datasets.coco import Coco, is_coco
from deploykit.datasets.labels import MULTILABEL_ADVICE, ClassIndex
from deploykit.datasets.tables import Row, Table, read_table
from deploykit.datasets.tag_cells import TagReader
from deploykit.datasets.text_rows import heading
from deploykit.errors import UsageError, quoted

log = logging.getLogger(__name__)

_LABEL_HEADINGS = ("label", "labels", "class", "target", "classindex", "classid", "labelid", "category", "classname")


def read_list(path: Path, classes: Classes | None, clips: bool = False) -> tuple[list[Path], list[int] | None]:
    """Reads the files that a list names, and their labels.

    Args:
        path: The list file or COCO file.
        classes: The model's classes. Without them, labels are not read.
        clips: Whether a line may also name a folder of frames.

    Returns:
        The files, and the class index of each or None for a list of paths alone. A file that is listed but missing
        is kept, so that it counts as failed.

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
    labels = _labels(table, classes)
    _warn_of_repeats(table, labels)
    return table.files(), labels


def read_list_names(path: Path, clips: bool) -> tuple[list[Path], list[str] | None]:
    """Reads the files that a list names, and their labels as they are written."""
    if is_coco(path):
        coco = Coco(path)
        files = coco.files()
        annotated = coco.annotated()
        if annotated is None:
            return files, None
        names = coco.categories()
        return files, [names[key] for key in _only_labels(annotated, files, path)]
    table = read_table(path, clips)
    if table.holds_only_paths():
        return table.files(), None
    return table.files(), list(_label_texts(table))


def _only_labels(tags: Sequence[Set[int]], files: list[Path], path: Path) -> list[int]:
    for file, own in zip(files, tags, strict=True):
        if len(own) != 1:
            raise UsageError(f"In {path}, {file.name} has {len(own)} categories; give it one, or {MULTILABEL_ADVICE}.")
    return [min(own) for own in tags]


def _labels(table: Table, classes: Classes) -> list[int]:
    index = ClassIndex(classes)
    labels = []
    for row, text in zip(table.rows, _label_texts(table), strict=True):
        try:
            labels.append(index.of(text, table.where(row)))
        except UsageError:
            if not TagReader(classes).holds_several(text):
                raise
            raise UsageError(
                f"{table.where(row)}: {quoted(text)} holds several tags; give each input one, or {MULTILABEL_ADVICE}."
            ) from None
    return labels


def _warn_of_repeats(table: Table, labels: list[int]) -> None:
    first_labels: dict[str, int] = {}
    for row, label in zip(table.rows, labels, strict=True):
        if first_labels.setdefault(row.cell(table.path_column), label) != label:
            where = table.where(row)
            log.warning(
                "%s: %s has two labels; if both are meant, %s.", where, row.cell(table.path_column), MULTILABEL_ADVICE
            )
            return


def _label_texts(table: Table) -> Iterator[str]:
    label_column, width = _label_column(table.header, table.rows, table.path_column, table.path)
    # An unquoted `tench, Tinca tinca` spills over the last column.
    may_spill = table.path_column < label_column and label_column == width - 1
    for row in table.rows:
        if not row.cell(label_column):
            raise UsageError(
                f"{table.where(row)}: {quoted(row.line.text)} has no label, or another separator than the other "
                f"lines; give each input one label, or {MULTILABEL_ADVICE}."
            )
        yield ", ".join(row.cells[label_column:]) if may_spill else row.cells[label_column]


def _label_column(header: list[str], rows: list[Row], path_column: int, path: Path) -> tuple[int, int]:
    """Returns the column that holds the label, and the number of columns."""
    headings = [heading(cell) for cell in header]
    if len(headings) > 1:
        for wanted in _LABEL_HEADINGS:
            if wanted in headings and headings.index(wanted) != path_column:
                return headings.index(wanted), len(headings)

    filled_columns: set[int] = set()
    for row in rows:
        filled_columns.update(column for column, cell in enumerate(row.cells) if cell)
    filled_columns.discard(path_column)
    # Several cells of words after the path are one name that holds the separator.
    only_words_follow = not any(cell[:1].isdigit() for row in rows for cell in row.cells[1:])
    is_one_name = path_column == 0 and len(headings) <= 2 and only_words_follow
    if len(filled_columns) == 1 or is_one_name:
        label_column = min(filled_columns)
        return label_column, label_column + 1
    line = next(row.line for row in rows if len(row.cells) > 2)
    raise UsageError(
        f"{path}, line {line.number}: several columns could be the label; head the right one `label`, "
        f"or {MULTILABEL_ADVICE}."
    )
