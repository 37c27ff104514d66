"""Reads a list in which an input has any number of tags, written as names, as indices or as a row of 0 and 1."""

import logging
import re
from pathlib import Path

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.labels import TRUTH_WORDS, ClassIndex
from deploykit.common.datasets.tables import Table, read_table
from deploykit.common.datasets.tag_cells import TagReader, tag_words
from deploykit.errors import UsageError, join_first, quoted

log = logging.getLogger(__name__)

_KINDS = ("tag", "(finding)?label", "class", "target", "categor(y|ie)", "attribute", "genre")
_TAG_HEADINGS = tuple(kind + ending for ending in ("", "s?name", "s?(id|index)") for kind in _KINDS)
_MARK = re.compile(r"(0|-?1)(?:[.,]0+)?(?:[eE][+-]?0+)?")  # np.savetxt writes 1 as 1.000e+00


def read_tag_list(path: Path, classes: Classes | None, clips: bool) -> tuple[list[Path], list[frozenset[int]] | None]:
    """Returns each file of a list once, and its tags. They are None without `classes`, and for paths alone."""
    table = read_table(path, clips)
    if classes is None or table.holds_only_paths():
        return list(dict.fromkeys(table.files())), None
    collected: dict[Path, frozenset[int]] = {}
    for file, tags in zip(table.files(), _tags(table, classes), strict=True):
        collected[file] = collected.get(file, frozenset()) | tags
    return list(collected), list(collected.values())


def mark_columns(table: Table) -> list[int]:
    """Returns the columns of a one-hot table. Most cells decide, so that a wrong one gets its error."""
    if table.headed(_TAG_HEADINGS):
        return []
    filled = {column: [cell for row in table.rows if (cell := row.cell(column))] for column in table.content_columns()}
    return [column for column, own in filled.items() if 2 * sum(_mark(cell) is not None for cell in own) > len(own)]


def wrong_mark(cell: str, where: str) -> UsageError:
    if not cell:
        return UsageError(f"{where}: the cell is blank; write 0 if the tag is absent, or remove the row if unknown.")
    if _mark(cell) == -1:
        return UsageError(f"{where}: -1 may mean absent or unknown; write 0 if the tag is absent, or remove the row.")
    return UsageError(f"{where}: {quoted(cell)} is neither 0 nor 1; write 1 if the tag is present and 0 if not.")


def _tags(table: Table, classes: Classes) -> list[frozenset[int]]:
    one_hot = _class_columns(table, classes)
    columns = one_hot or table.label_columns(_TAG_HEADINGS)
    if ignored := [table.header[column] for column in table.other_columns() if column not in columns]:
        log.info("%s: ignored the columns %s.", table.path, join_first(filter(None, ignored)))
    if one_hot:
        table.check_width()
        marks = [[row.cell(column) for column in columns] for row in table.rows]
        return _set_marks(table, marks, [quoted(table.header[column]) for column in columns])
    cells = [row.filled(columns) for row in table.rows]
    if marks := _unheaded_marks(table, cells, classes):
        log.warning("%s does not name its columns of 0 and 1, so their order gives the class indices.", table.path)
        return _set_marks(table, marks, [f"of class {index}" for index in range(len(classes.labels))])
    reader = TagReader(classes)
    return [reader.of(", ".join(own), table.where(row)) for row, own in zip(table.rows, cells, strict=True)]


def _class_columns(table: Table, classes: Classes) -> list[int]:
    """Returns the column of each class, or [] if the header is not that of a one-hot table."""
    count, index, others = len(classes.labels), ClassIndex(classes), table.other_columns()
    if tuple(table.header[column] for column in others) == classes.labels:  # also where two classes share a name
        return others
    named: dict[int, int] = {}
    for column in others:
        name = table.header[column]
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


def _unheaded_marks(table: Table, cells: list[list[str]], classes: Classes) -> list[list[str]]:
    """Returns the words of each row if all are 0 or 1 and they cannot be indices. Returns [] if they are tags."""
    count, names = len(classes.labels), {label.casefold() for label in classes.labels if not label.isdecimal()}
    rows = []
    for own in cells:
        words = own if "" in own else [word[0] for word in tag_words(", ".join(own))]
        if any(word and (_mark(word) is None or word.casefold() in names) for word in words):
            return []
        rows.append(words)
    if blank := next((row for row, words in zip(table.rows, rows, strict=True) if "" in words), None):
        raise wrong_mark("", table.where(blank))
    wrong_length = next((at for at, words in enumerate(rows) if len(words) != count), None)
    indices = ([_mark(word) for word in words if word[:1].isdecimal()] for words in rows)
    if all(len(set(own) & set(range(count))) == len(words) for own, words in zip(indices, rows, strict=True)):
        if wrong_length is not None:
            return []
        raise UsageError(
            f"The numbers in {table.path} could be class indices, or a 0 or 1 for each class; write the tags as "
            "names or as index:0, or give each class a column headed with its name."
        )
    if wrong_length is not None:
        raise UsageError(
            f"{table.where(table.rows[wrong_length])}: it has {len(rows[wrong_length])} values of 0 or 1 for the "
            f"model's {count} classes; give one for each class, or list each tag once."
        )
    return rows


def _set_marks(table: Table, marks: list[list[str]], titles: list[str]) -> list[frozenset[int]]:
    """Returns the positions of the ones in each row."""
    tags = []
    for row, own in zip(table.rows, marks, strict=True):
        values = [_mark(cell) for cell in own]
        for cell, value, title in zip(own, values, titles, strict=True):
            if value not in (0, 1):
                raise wrong_mark(cell, f"{table.where(row)}, column {title}")
        tags.append(frozenset(index for index, value in enumerate(values) if value))
    return tags


def _mark(cell: str) -> int | None:
    """Returns 1 for yes, 0 for no, -1 as it is, and None for any other cell."""
    number = _MARK.fullmatch(cell)
    return int(number[1]) if number else TRUTH_WORDS.get(cell.casefold())
