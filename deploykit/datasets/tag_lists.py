"""Reads a list in which an input has any number of tags, written as names, as indices or as a row of 0 and 1."""

import logging
from pathlib import Path

from deploykit.core.classes import Classes
from deploykit.datasets.one_hot import (
    BOOKKEEPING_HEADING,
    TAG_HEADING,
    class_columns,
    in_columns,
    mark_of,
    read_marks,
    words_of,
    wrong_mark,
)
from deploykit.datasets.tables import Row, Table, read_table
from deploykit.datasets.tag_cells import TagReader
from deploykit.datasets.text_rows import heading
from deploykit.errors import UsageError, quoted, some

log = logging.getLogger(__name__)


def read_tag_list(path: Path, classes: Classes | None, clips: bool) -> tuple[list[Path], list[frozenset[int]] | None]:
    """Returns each file of a list once, and its tags. They are None without `classes`, and for paths alone."""
    table = in_columns(read_table(path, clips))
    if classes is None or table.holds_only_paths():
        return list(dict.fromkeys(table.files())), None
    collected: dict[Path, frozenset[int]] = {}
    for file, tags in zip(table.files(), _tags(table, classes), strict=True):
        collected[file] = collected.get(file, frozenset()) | tags
    return list(collected), list(collected.values())


def _tags(table: Table, classes: Classes) -> list[frozenset[int]]:
    if columns := class_columns(table, classes):
        _note_ignored(table, columns)
        return read_marks(table, columns)
    columns = _tag_columns(table)
    _note_ignored(table, columns)
    cells = [_tag_cells(row, columns) for row in table.rows]
    reader = TagReader(classes)
    if (marked := _unheaded_marks(table, cells, classes)) is not None:
        return marked
    return [reader.of(_joined(own), table.where(row)) for row, own in zip(table.rows, cells, strict=True)]


def _tag_cells(row: Row, columns: list[int]) -> list[str]:
    return [row.cells[column] for column in columns if column < len(row.cells)]


def _joined(cells: list[str]) -> str:
    return ", ".join(cell for cell in cells if cell)


def _note_ignored(table: Table, used: list[int]) -> None:
    unused = sorted(set(table.other_columns()) - set(used))
    if names := [table.header[column] for column in unused if table.header[column]]:
        log.info("%s: ignored the columns %s.", table.path, some(names))


def _tag_columns(table: Table) -> list[int]:
    """Returns the columns that are headed as tags, or else all that may hold tags."""
    widest = max(table.rows, key=lambda row: len(row.cells))
    if len(table.header) < 2:
        if 0 < table.path_column < len(widest.cells) - 1:
            raise UsageError(
                f"{table.where(widest)}: there are cells on both sides of the path; add a header, and head the "
                "column of tags `tags`."
            )
        return [column for column in range(len(widest.cells)) if column != table.path_column]

    headings = {column: heading(table.header[column]) for column in table.other_columns()}
    stems = {column: match["stem"] for column, name in headings.items() if (match := TAG_HEADING.fullmatch(name))}
    if stems:  # `tag1, tag2` belong together, but `class_id, class_name` say the same twice
        best = min(stems.values(), key=lambda stem: (stem.endswith(("id", "ids", "index")), stem[:3] != "tag"))
        columns = [column for column, stem in stems.items() if stem == best]
    else:
        columns = [column for column, name in headings.items() if not BOOKKEEPING_HEADING.fullmatch(name)]
    if not columns:
        raise UsageError(
            f"No column of {table.path} ({some(table.header)}) holds tags; head the right one `tags`, "
            "in the line just above the first file."
        )
    if columns[-1] == len(table.header) - 1:  # unquoted tags spill over the last column
        columns += range(len(table.header), len(widest.cells))
    elif len(widest.cells) > len(table.header):
        raise UsageError(f"{table.where(widest)}: it has more cells than the header; put its tags in double quotes.")
    return columns


def _unheaded_marks(table: Table, cells: list[list[str]], classes: Classes) -> list[frozenset[int]] | None:
    """Reads rows that hold only 0 and 1 as one-hot, if they cannot be indices. Returns None if they are tags."""
    count = len(classes.labels)
    labels = {label.casefold() for label in classes.labels if not label.isdecimal()}
    rows = []
    for own in cells:
        words = words_of(_joined(own))
        if any(mark_of(word) is None or word.casefold() in labels for word in words):
            return None
        if "" in own[:-1] and own[-1]:
            words = own
        rows.append(words)

    could_be_indices = all(_could_be_indices(words, count) for words in rows)
    could_be_marks = all(len(words) == count for words in rows)
    if could_be_indices and could_be_marks:
        raise UsageError(
            f"The numbers in {table.path} could be class indices, or a 0 or 1 for each class; write the tags as "
            "names or as index:0, or give each class a column headed with its name."
        )
    if could_be_indices:
        return None
    tags = []
    for row, words in zip(table.rows, rows, strict=True):
        if wrong := [word for word in words if mark_of(word) not in (0, 1)]:
            raise wrong_mark(wrong[0], table.where(row))
        if len(words) != count:
            raise UsageError(
                f"{table.where(row)}: it has {len(words)} values of 0 or 1 for the model's {count} classes; give one "
                "for each class, or list each tag once."
            )
        tags.append(frozenset(index for index, word in enumerate(words) if mark_of(word)))
    log.warning("%s does not name its columns of 0 and 1, so their order gives the class indices.", table.path)
    return tags


def _could_be_indices(words: list[str], count: int) -> bool:
    marks = {mark_of(word) for word in words if word[:1].isdecimal()}
    return len(marks) == len(words) and marks <= set(range(count))
