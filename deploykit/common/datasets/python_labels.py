"""Reads labels that are Python values: class indices, names, or rows of 0 and 1."""

from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.common.core.classes import Classes, LabelKind
from deploykit.common.datasets.arrays import array_classes, array_names, array_tags
from deploykit.common.datasets.dataset import how_to_label
from deploykit.common.datasets.labels import ClassIndex, tag_matrix
from deploykit.errors import UsageError


def read_labels(labels: list[Any], name: Path, classes: Classes, kind: LabelKind) -> Any:
    """Returns class indices, a matrix of tags or the names of identities, or None if no input has a label."""
    missing = [row for row, label in enumerate(labels) if label is None]
    if len(missing) == len(labels):
        return None
    if kind in ("boxes", "mask"):
        raise UsageError(
            f"Boxes and masks are not read from Python objects, so in place of {name}, {how_to_label(kind)}."
        )
    if missing:
        raise UsageError(f"Input {missing[0]} of {name} has no label, and others have one; label all or none.")
    if kind == "tags" and all(map(_is_list_of_names, labels)):
        index = ClassIndex(classes)
        rows = [[index.by_name(tag, f"{name}, row {row}") for tag in tags] for row, tags in enumerate(labels)]
        return tag_matrix(rows, classes)
    try:
        array = np.asarray(labels)
    except ValueError:
        raise UsageError(
            f"The labels of {name} differ in length; give each input one class, or for tags a list of names or a "
            "0 or 1 for each class."
        ) from None
    if kind == "identity":
        return array_names(array, len(labels), name)
    if kind == "tags":
        return array_tags(array, len(labels), name, classes)
    if array.size == len(labels) and array.dtype.kind in "biuf":
        return [_index(number, f"{name}, row {row}", classes) for row, number in enumerate(array.ravel().tolist())]
    return array_classes(array, len(labels), name, classes)


def _is_list_of_names(label: object) -> bool:
    return isinstance(label, list | tuple | set) and all(isinstance(tag, str) for tag in label)


def _index(number: Real, where: str, classes: Classes) -> int:
    """A number is an index, as it is to PyTorch's losses, even where the classes are named by numbers."""
    if number not in range(len(classes.labels)):
        raise UsageError(f"{where}: {number} is not a class index; the model's are 0 to {len(classes.labels) - 1}.")
    return int(float(number))
