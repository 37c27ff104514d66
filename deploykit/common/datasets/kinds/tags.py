"""Labels of which an input has any number, written as names, as indices or as a row of 0 and 1."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.coco import Coco
from deploykit.common.datasets.kinds.base import LabelKind, LabelledFiles
from deploykit.common.datasets.labels import TRUTH_WORDS, ClassIndex, label_text, tag_words
from deploykit.common.datasets.tables import Table
from deploykit.errors import UsageError, join_first, quoted

log = logging.getLogger(__name__)

TagMatrix: TypeAlias = NDArray[np.uint8]

_WORDS = ("tag", "(finding)?label", "class", "target", "categor(y|ie)", "attribute", "genre")
_HEADINGS = tuple(word + ending for ending in ("", "s?name", "s?(id|index)") for word in _WORDS)
_MARK = re.compile(r"(0|-?1)(?:[.,]0+)?(?:[eE][+-]?0+)?")  # np.savetxt writes 1 as 1.000e+00


class Tags(LabelKind):
    """A label is a row with a 0 or a 1 for each class. A file that a list repeats is one input with all its tags."""

    name = "tags"

    def read_rows(self, table: Table, classes: Classes | None) -> LabelledFiles:
        collected: dict[Path, set[int]] = {file: set() for file in table.files()}
        if classes is None or not table.has_labels:
            return list(collected), None
        for file, tags in zip(table.files(), _tags_of_rows(table, classes), strict=True):
            collected[file].update(tags)
        return list(collected), _matrix(list(collected.values()), classes)

    def from_folders(self, names: list[str], folders: list[str], root: Path, classes: Classes) -> TagMatrix:
        indices = ClassIndex(classes).of_folders(folders, root)
        return _matrix([[indices[name]] for name in names], classes)

    def from_coco(self, coco: Coco, classes: Classes) -> TagMatrix:
        indices = coco.class_indices(classes)
        tags = [[indices[key] for key in own.values() if key in indices] for own in coco.annotations]
        return _matrix(tags, classes)

    def from_array(self, labels: NDArray[Any], path: Path, classes: Classes) -> TagMatrix:
        """Reads a matrix of 0 and 1 with a column for each class, or else one label or text of tags for each image."""
        shape, labels = (len(labels), len(classes.labels)), np.asarray(labels).reshape(len(labels), -1)
        if labels.shape == shape and labels.dtype.kind in "biuf":
            if len(wrong := np.argwhere((labels != 0) & (labels != 1))):
                row, column = wrong[0]
                raise _wrong_mark(str(labels[row, column]), f"{path}, row {row}, column {column}")
            return labels.astype(np.uint8)
        if labels.shape[1] != 1:
            raise UsageError(
                f"The labels of {path} are {labels.dtype} of shape {labels.shape}; save 0 and 1 in shape {shape}, with "
                "a row for each image and a column for each class."
            )
        index, texts = ClassIndex(classes), map(label_text, labels.ravel())
        return _matrix([index.of_tags(text, f"{path}, row {row}") for row, text in enumerate(texts)], classes)

    def from_python(self, labels: list[Any], name: Path, classes: Classes) -> Any:
        if not all(isinstance(own, list | tuple | set) and all(isinstance(tag, str) for tag in own) for own in labels):
            return super().from_python(labels, name, classes)
        index = ClassIndex(classes)
        tags = [[index.by_name(tag, f"{name}, row {row}") for tag in own] for row, own in enumerate(labels)]
        return _matrix(tags, classes)

    def has_class(self, label: TagMatrix, index: int) -> bool:
        return bool(label[index])

    def balanced_weights(self, labels: list[TagMatrix], count: int) -> NDArray[np.float64]:
        """Makes the inputs with a tag count like those without."""
        present = np.sum(labels, axis=0, dtype=np.float64)
        return np.asarray(np.maximum(len(labels) - present, 1) / np.maximum(present, 1))


def mark_columns(table: Table) -> list[int]:
    """Returns the columns of a one-hot table. Most cells decide, so that a wrong one gets its error."""
    if table.headed(_HEADINGS):
        return []
    filled = {column: [cell for row in table.rows if (cell := row.cell(column))] for column in table.content_columns()}
    return [column for column, own in filled.items() if 2 * sum(_mark(cell) is not None for cell in own) > len(own)]


def _matrix(tags: Sequence[Iterable[int]], classes: Classes) -> TagMatrix:
    matrix = np.zeros((len(tags), len(classes.labels)), np.uint8)
    for row, indices in enumerate(tags):
        matrix[row, list(indices)] = 1
    return matrix


def _tags_of_rows(table: Table, classes: Classes) -> Sequence[Iterable[int]]:
    one_hot = _class_columns(table, classes)
    columns = one_hot or table.label_columns(_HEADINGS)
    if ignored := [name for column, name in enumerate(table.header) if column not in columns]:
        log.info("%s: ignored the columns %s.", table.path, join_first(filter(None, ignored)))
    if one_hot:
        table.check_width()
        return _ones(table, [[row.cell(column) for column in columns] for row in table.rows], classes)
    cells = table.label_cells(_HEADINGS)
    words = [own if "" in own else [word[0] for word in tag_words(", ".join(own))] for own in cells]
    if _are_one_hot(words, classes, table.path):
        tags = _ones(table, words, classes)
        log.warning("%s does not name its columns of 0 and 1, so their order gives the class indices.", table.path)
        return tags
    index = ClassIndex(classes)
    return [index.of_tags(", ".join(own), table.where(row)) for row, own in zip(table.rows, cells, strict=True)]


def _class_columns(table: Table, classes: Classes) -> list[int]:
    """Returns the column of each class, or [] if the header is not that of a one-hot table."""
    count, index = len(classes.labels), ClassIndex(classes)
    if tuple(table.header) == classes.labels:  # also where two classes share a name
        return list(range(count))
    named: dict[int, int] = {}
    for column, name in enumerate(table.header):
        if not index.matches(name) and name.isdecimal():
            name = f"index:{name}"
        if index.matches(name) and named.setdefault(index.by_name(name, f"{table.path}, header"), column) != column:
            raise UsageError(f"{table.path} has two columns for the class {quoted(name)}; keep one.")
    if len(named) == count:
        return [named[number] for number in range(count)]
    marked = mark_columns(table)
    names = join_first(table.header[column] for column in marked)
    if marked and (classes.named or len(marked) != count):
        missing = join_first(label for number, label in enumerate(classes.labels) if number not in named)
        raise UsageError(
            f"The columns of 0 and 1 in {table.path} ({names}) do not match the model's {count} classes, with no "
            f"column for {missing}; head one with the name of each class, or head a column of indices `tags`."
        )
    if marked:
        log.warning("The model has no class names, so the order of the columns of %s (%s) is used.", table.path, names)
    return marked


def _are_one_hot(rows: list[list[str]], classes: Classes, path: Path) -> bool:
    """Tells whether all words are 0 or 1, and cannot be indices."""
    count, names = len(classes.labels), {label.casefold() for label in classes.labels if not label.isdecimal()}
    if any(word and (_mark(word) is None or word.casefold() in names) for words in rows for word in words):
        return False
    for words in rows:
        indices = {_mark(word) for word in words if word[:1].isdecimal() and _mark(word) in range(count)}
        if len(indices) < len(words):
            return True
    if all(len(words) == count for words in rows):
        raise UsageError(
            f"The numbers in {path} could be class indices, or a 0 or 1 for each class; write the tags as names or as "
            "index:0, or give each class a column headed with its name."
        )
    return False


def _ones(table: Table, marks: list[list[str]], classes: Classes) -> list[list[int]]:
    """Returns the positions of the ones in each row, which must have a 0 or a 1 for each class."""
    for row, own in zip(table.rows, marks, strict=True):
        if len(own) != len(classes.labels):
            raise UsageError(
                f"{table.where(row)}: it has {len(own)} values of 0 or 1 for the model's {len(classes.labels)} "
                "classes; give one for each class, or list each tag once."
            )
        for cell, label in zip(own, classes.labels, strict=True):
            if _mark(cell) not in (0, 1):
                raise _wrong_mark(cell, f"{table.where(row)}, column {quoted(label)}")
    return [[index for index, cell in enumerate(own) if _mark(cell)] for own in marks]


def _mark(cell: str) -> int | None:
    """Returns 1 for yes, 0 for no, -1 as it is, and None for any other cell."""
    number = _MARK.fullmatch(cell)
    return int(number[1]) if number else TRUTH_WORDS.get(cell.casefold())


def _wrong_mark(cell: str, where: str) -> UsageError:
    if not cell:
        return UsageError(f"{where}: the cell is blank; write 0 if the tag is absent, or remove the row if unknown.")
    if _mark(cell) == -1:
        return UsageError(f"{where}: -1 may mean absent or unknown; write 0 if the tag is absent, or remove the row.")
    return UsageError(f"{where}: {quoted(cell)} is neither 0 nor 1; write 1 if the tag is present and 0 if not.")
