"""Labels that are measurements: a number for each of the model's values, or an array in the shape of its map."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.classes import Classes
from deploykit.common.core.geometry import Framing
from deploykit.common.datasets.kinds.base import LabelKind, LabelledFiles
from deploykit.common.datasets.labels import tag_words
from deploykit.common.datasets.tables import Table
from deploykit.common.datasets.text_rows import heading
from deploykit.errors import UsageError, join_first, quoted
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_HEADINGS = ("label", "target", "value")
_DECIMAL_COMMA = re.compile(r"(?![+-]?[1-9]\d{0,2},\d{3}$)[+-]?\d*,\d+([eE][+-]?\d+)?")  # 1,234 may be a thousand


class Numbers(LabelKind):
    """A label is a float32 array. The model's classes are the names of its values, and a map has none."""

    name = "numbers"
    advice = "list the files with their numbers, as `path,age`, or give maps as the `labels` of an .npz or HDF5 file"

    def read_folder(self, root: Path, classes: Classes | None, clips: bool) -> LabelledFiles:
        return super().read_folder(root, None, clips)

    def from_table(self, table: Table, classes: Classes) -> NDArray[np.float32]:
        if not classes.labels:
            raise UsageError(f"{table.path} cannot label a model that gives a map; give maps in an .npz or HDF5 file.")
        count, rows = len(classes.labels), _cells(table, classes)
        rows = [[word[0] for word in tag_words(own[0])] if _holds_several(own, count) else own for own in rows]
        has_commas = any(_DECIMAL_COMMA.fullmatch(cell) for own in rows for cell in own)
        labels = []
        for row, own in zip(table.rows, rows, strict=True):
            if len(own) != count:
                raise UsageError(
                    f"{table.where(row)}: it has {len(own)} numbers for the model's {count}; give one for each, or "
                    f"head their columns with the names that export is given as {flag('labels')}."
                )
            labels.append([_number(cell, has_commas, table.where(row)) for cell in own])
        return np.array(labels, np.float32)

    def from_array(self, labels: NDArray[Any], path: Path, classes: Classes) -> NDArray[np.float32]:
        labels, count = np.asarray(labels), len(classes.labels)
        if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
            raise UsageError(f"The labels of {path} are not all finite numbers; leave out the inputs that have none.")
        if count and labels[0].size != count:
            raise UsageError(f"The labels of {path} have the shape {labels.shape}; give {count} for each input.")
        return labels.astype(np.float32).reshape(len(labels), *((count,) if count else labels.shape[1:]))

    def targets(self, labels: Sequence[Any], framings: Sequence[Framing]) -> NDArray[np.float32]:
        return np.stack(labels)


def value_names(table: Table) -> tuple[str, ...]:
    """Returns the headings of the columns that hold labels."""
    return tuple(table.header[column] for column in table.label_columns(_HEADINGS)) if table.header else ()


def _cells(table: Table, classes: Classes) -> list[list[str]]:
    """Takes the columns that are headed with the names of the values, or else the label columns in their order."""
    wanted, headings = ([heading(name) for name in names] for names in (classes.labels, table.header))
    if classes.named and len(set(wanted) & set(headings)) == len(wanted):
        table.check_width()
        return [[row.cell(headings.index(name)) for name in wanted] for row in table.rows]
    names = value_names(table)
    if classes.named and len(names) == len(wanted) > 1:
        message = "The columns of %s (%s) are not named like the model's values (%s), so their order counts."
        log.warning(message, table.path, join_first(names), join_first(classes.labels))
    return table.label_cells(_HEADINGS)


def _holds_several(cells: list[str], count: int) -> bool:
    return len(cells) == 1 and (count > 1 or cells[0].startswith("["))


def _number(cell: str, has_decimal_commas: bool, where: str) -> float:
    """Reads a number. Beside decimal commas a point is refused, since it may set off thousands."""
    text = cell.translate(str.maketrans(",.", ".,")) if has_decimal_commas else cell
    try:
        number = float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        example = "-1234,5" if has_decimal_commas else "-1234.5"
        raise UsageError(f"{where}: {quoted(cell)} is not a plain number; write it like {example}, or remove the line.")
    return number
