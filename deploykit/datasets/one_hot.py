"""Reads tables that have a column of 0 and 1 for each class."""

import logging
import re

from deploykit.core.classes import Classes
from deploykit.datasets.labels import TRUTH_WORDS, ClassIndex
from deploykit.datasets.tables import Row, Table
from deploykit.datasets.tag_cells import pieces_of
from deploykit.datasets.text_rows import heading
from deploykit.errors import UsageError, quoted, some

log = logging.getLogger(__name__)

TAG_HEADING = re.compile(
    r"(?P<stem>(finding)?(tag|label|class|target|category|categorie|attribute|genre)(e?s)?(names?|ids?|index)?)"
    r"(?P<number>\d*)"
)
BOOKKEEPING_HEADING = re.compile(r"(image|img|row)?(id|index|idx)|unnamed\d+|k?fold|split|is(train|val|valid|test)|")
_MARK = re.compile(r"(0|-?1)(?:[.,]0+)?(?:[eE][+-]?0+)?")  # np.savetxt writes 1 as 1.000e+00


def mark_of(cell: str) -> int | None:
    """Returns 1 for yes, 0 for no, -1 as it is, and None for any other cell."""
    if number := _MARK.fullmatch(cell):
        return int(number[1])
    return TRUTH_WORDS.get(cell.casefold())


def words_of(text: str) -> list[str]:
    return [word for piece in pieces_of(text) for word in piece.split()]


def in_columns(table: Table) -> Table:
    """Gives each mark a cell of its own, if spaces separate them and the header has a word for each."""
    if len(table.header) != 2 or table.path_column != 0 or any(len(row.cells) != 2 for row in table.rows):
        return table
    names = words_of(table.header[1])
    rows = [row._replace(cells=[row.cell(table.path_column), *words_of(row.cells[1])]) for row in table.rows]
    for row in rows:
        if len(row.cells) != len(names) + 1 or any(mark_of(cell) is None for cell in row.cells[1:]):
            return table
    return table._replace(header=[table.header[0], *names], rows=rows)


def mark_columns(table: Table) -> list[int]:
    """Returns the columns that stand for classes, judged without a model. A table with a column of tags has none."""
    columns = [column for column in table.other_columns() if not _is_bookkeeping(table.header[column])]
    tag_headings = {
        column: match for column in columns if (match := TAG_HEADING.fullmatch(heading(table.header[column])))
    }
    if any(not match["number"] for match in tag_headings.values()):
        return []
    marked = [column for column in columns if _holds_marks(table, column)]
    # `label1, label2` may hold indices. Marks fill every such column, and repeat within a row.
    if tag_headings and not (set(tag_headings) <= set(marked) and _repeats_a_mark(table, list(tag_headings))):
        return []
    return marked


def _is_bookkeeping(name: str) -> bool:
    return BOOKKEEPING_HEADING.fullmatch(heading(name)) is not None


def _holds_marks(table: Table, column: int) -> bool:
    """Goes by most of the cells, so that a wrong cell gets its error and does not hide its column."""
    filled = [cell for row in table.rows if (cell := row.cell(column))]
    return sum(mark_of(cell) is not None for cell in filled) > len(filled) / 2


def _repeats_a_mark(table: Table, columns: list[int]) -> bool:
    for row in table.rows:
        filled = [cell for column in columns if (cell := row.cell(column))]
        if len(set(filled)) < len(filled):
            return True
    return False


def class_columns(table: Table, classes: Classes) -> list[int] | None:
    """Returns the column of each class, or None if the header is not that of a one-hot table."""
    count = len(classes.labels)
    named = _columns_by_name(table, classes)
    if len(named) == count:
        return [named[index] for index in range(count)]
    marked = mark_columns(table)
    names = [table.header[column] for column in marked]
    if classes.named and named:
        missing = [label for index, label in enumerate(classes.labels) if index not in named]
        raise UsageError(
            f"{table.path} has no column for {some(missing)}; head a column with the name of each of the model's "
            f"{count} classes."
        )
    if not marked:
        return None
    if sorted(names) == sorted(map(str, range(count))):
        return [marked[names.index(str(index))] for index in range(count)]
    if not classes.named and len(marked) == count:
        log.warning(
            "The model's classes have no names, so the order of the columns of %s (%s) gives the indices.",
            table.path,
            some(names),
        )
        return marked
    raise UsageError(
        f"The {len(marked)} columns of 0 and 1 in {table.path} ({some(names)}) do not match the model's {count} "
        f"classes ({some(classes.labels)}); head a column with the name of each class, or head a column of indices "
        "`tags`."
    )


def _columns_by_name(table: Table, classes: Classes) -> dict[int, int]:
    """Maps the index of each class that the header names to its column."""
    names = [table.header[column] for column in table.other_columns()]
    if tuple(names) == classes.labels:  # also where two classes share a name
        return dict(enumerate(table.other_columns()))
    index = ClassIndex(classes)
    columns: dict[int, int] = {}
    for column, name in zip(table.other_columns(), names, strict=True):
        if not name or not index.matches(name):
            continue
        found = index.by_name(name, f"{table.path}, header")
        if found in columns:
            raise UsageError(f"{table.path} has two columns for the class {quoted(name)}; keep one.")
        columns[found] = column
    return columns


def read_marks(table: Table, columns: list[int]) -> list[frozenset[int]]:
    """Returns the tags of each row, given the column of each class."""
    tags = []
    for row in table.rows:
        if len(row.cells) > len(table.header):
            raise UsageError(
                f"{table.where(row)}: it has {len(row.cells)} cells and the header has {len(table.header)}; "
                "give every column a heading, and quote a cell that holds the separator."
            )
        tags.append(frozenset(index for index, column in enumerate(columns) if _is_set(table, row, column)))
    return tags


def _is_set(table: Table, row: Row, column: int) -> bool:
    cell = row.cell(column)
    mark = mark_of(cell)
    if mark not in (0, 1):
        raise wrong_mark(cell, f"{table.where(row)}, column {quoted(table.header[column])}")
    return mark == 1


def wrong_mark(cell: str, where: str) -> UsageError:
    if not cell:
        return UsageError(f"{where}: the cell is blank; write 0 if the tag is absent, or remove the row if unknown.")
    if mark_of(cell) == -1:
        return UsageError(f"{where}: -1 may mean absent or unknown; write 0 if the tag is absent, or remove the row.")
    return UsageError(f"{where}: {quoted(cell)} is neither 0 nor 1; write 1 if the tag is present and 0 if not.")
