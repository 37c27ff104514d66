"""Labels of which each input has one: a class of the model, or an identity that only the data names."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.coco import Coco
from deploykit.common.datasets.kinds.base import LabelKind
from deploykit.common.datasets.labels import ClassIndex, label_text, tag_words
from deploykit.common.datasets.tables import Table
from deploykit.errors import UsageError, quoted
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_HEADINGS = ("label", "class", "target", "classindex", "classid", "labelid", "category", "classname")


class OneClass(LabelKind):
    """A label is the index of one of the model's classes."""

    name = "classes"
    is_one_class = True

    def from_folders(self, names: list[str], folders: list[str], root: Path, classes: Classes) -> list[Any]:
        indices = ClassIndex(classes).of_folders(folders, root)
        return [indices[name] for name in names]

    def from_table(self, table: Table, classes: Classes) -> list[Any]:
        index, labels, first_labels = ClassIndex(classes), [], dict[Path, int]()
        for row, text in zip(table.rows, _texts_of_table(table), strict=True):
            if not index.matches(text) and sum(bool(index.matches(word[0])) for word in tag_words(text)) > 1:
                raise _not_one(f"{table.where(row)}: {quoted(text)} holds several tags; give one")
            labels.append(index.of(text, table.where(row)))
        rows = zip(table.files(), labels, strict=True)
        if twice := next((file for file, label in rows if first_labels.setdefault(file, label) != label), None):
            log.warning("%s: %s has two labels; if both are meant, %s.", table.path, twice.name, _multilabel_advice())
        return labels

    def from_coco(self, coco: Coco, classes: Classes) -> list[Any]:
        return _only_categories(coco, coco.class_indices(classes))

    def from_array(self, labels: NDArray[Any], path: Path, classes: Classes) -> list[Any]:
        index = ClassIndex(classes)
        return [index.of(text, f"{path}, row {row}") for row, text in enumerate(_texts_of_array(labels, path))]

    def from_python(self, labels: list[Any], name: Path, classes: Classes) -> Any:
        """Takes a number as an index, as PyTorch's losses do, even where the classes are named by numbers."""
        numbers = [label[0] if isinstance(label, list) and len(label) == 1 else label for label in labels]
        if not all(isinstance(number, int | float) for number in numbers):
            return super().from_python(labels, name, classes)
        for row, number in enumerate(numbers):
            if number not in range(count := len(classes.labels)):
                raise UsageError(f"{name}, row {row}: {number} is not a class index; the model's are 0 to {count - 1}.")
        return list(map(int, numbers))

    def has_class(self, label: int, index: int) -> bool:
        return label == index

    def balanced_weights(self, labels: list[int], count: int) -> NDArray[np.float64]:
        return np.asarray(len(labels) / (count * np.maximum(np.bincount(labels, minlength=count), 1)))


class Identity(OneClass):
    """A label is any name. Names are numbered in their sorted order, whatever classes the model has."""

    name = "identities"
    from_python = LabelKind.from_python

    def from_folders(self, names: list[str], folders: list[str], root: Path, classes: Classes) -> list[str]:
        return names

    def from_table(self, table: Table, classes: Classes) -> list[str]:
        return _texts_of_table(table)

    def from_coco(self, coco: Coco, classes: Classes) -> list[str]:
        return _only_categories(coco, coco.categories)

    def from_array(self, labels: NDArray[Any], path: Path, classes: Classes) -> list[str]:
        return _texts_of_array(labels, path)

    def numbered(self, labels: list[str]) -> tuple[list[int], tuple[str, ...]]:
        numbers = {name: number for number, name in enumerate(sorted(set(labels)))}
        return [numbers[name] for name in labels], tuple(numbers)


def _texts_of_table(table: Table) -> list[str]:
    """Returns each row's label. Cells of words under one heading are one name, as `tench, Tinca tinca` is."""
    has_several = len(table.label_columns(_HEADINGS)) > 1
    texts = []
    for row, own in zip(table.rows, table.label_cells(_HEADINGS), strict=True):
        cells = [cell for cell in own if cell]
        if not cells:
            raise _not_one(f"{table.where(row)}: {quoted(row.line.text)} has no label; give it one")
        if len(cells) > 1 and (has_several or any(cell[0].isdigit() for cell in cells)):
            raise _not_one(f"{table.where(row)}: several columns could be the label; head the right one `label`")
        texts.append(", ".join(cells))
    return texts


def _texts_of_array(labels: NDArray[Any], path: Path) -> list[str]:
    if labels.size != len(labels):
        raise _not_one(f"{path} has {len(labels)} images but labels of shape {labels.shape}; give one for each")
    return list(map(label_text, np.ravel(labels)))


def _only_categories(coco: Coco, label_of_id: dict[int, Any]) -> list[Any]:
    labels = []
    for file, annotations in zip(coco.files, coco.annotations, strict=True):
        own = {label_of_id[key] for key in annotations.values() if key in label_of_id}
        if len(own) != 1:
            raise _not_one(f"In {coco.path}, {file.name} has {len(own)} categories; give it one")
        labels.append(own.pop())
    return labels


def _not_one(cause_and_remedy: str) -> UsageError:
    return UsageError(f"{cause_and_remedy}, or {_multilabel_advice()}.")


def _multilabel_advice() -> str:
    return f"use a model exported with {flag('task', 'multilabel')}"
