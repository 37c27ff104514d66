"""Cuts a list file into a header and rows, each of which names a photo or a video."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from deploykit.common.core.filetypes import MEDIA_SUFFIXES
from deploykit.common.datasets.listed_files import find_files, located
from deploykit.common.datasets.text_rows import SEPARATORS, Line, cells, heading, is_comment, read_lines, unquoted
from deploykit.errors import UsageError, join_first, quoted

log = logging.getLogger(__name__)

Locate = Callable[[str], Path | None]
"""Finds the file at a path that is relative to the list, if it exists."""

_LINES_TO_JUDGE = 40
_MAX_SPACES = 64  # in one path
_PATH_HEADING = re.compile(r"(?=.)(image|img|photo|video|clip|frame|file|input)?s?(file)?(path|name|id|dir|folder)?s?")
_USUAL_HEADING = re.compile(r".*(id|name|path)|(label|tag|class|target)(e?s)?|image|img|file|video|category")
_BOOKKEEPING = re.compile(r"(image|img|row)?(id|index|idx)|unnamed\d+|k?fold|split|is(train|val|valid|test)|")
_HEAD_IT = "head the column of labels `label`, in the line just above the first file"
MEDIA_NAME = re.compile(rf"({'|'.join(map(re.escape, sorted(MEDIA_SUFFIXES)))})[\"']?(?=$|[\s;,|])", re.IGNORECASE)
_AFTER_NAME = re.compile(rf"{MEDIA_NAME.pattern} *(?P<next>[^ ])", re.IGNORECASE)


class Row(NamedTuple):
    line: Line
    file: Path
    """It may be missing, and then counts as failed."""
    cells: list[str]
    """The cells beside the path, up to the last that is not empty."""

    def cell(self, column: int) -> str:
        return _cell(self.cells, column)

    def filled(self, columns: list[int]) -> list[str]:
        """Returns the cells of these columns, up to the last that is not empty."""
        own = [self.cell(column) for column in columns]
        while own and not own[-1]:
            own.pop()
        return own


class Table(NamedTuple):
    """A list's rows. Its columns are counted without that of the paths."""

    path: Path
    header: list[str]
    rows: list[Row]
    columns_before_path: int = 0

    @property
    def has_labels(self) -> bool:
        return any(row.cells for row in self.rows)

    def files(self) -> list[Path]:
        return [row.file for row in self.rows]

    def where(self, row: Row) -> str:
        return f"{self.path}, line {row.line.number}"

    def content_columns(self) -> list[int]:
        """Returns the columns of the header, without those such as `id` and `split`."""
        return [column for column, name in enumerate(self.header) if not _BOOKKEEPING.fullmatch(heading(name))]

    def headed(self, headings: Sequence[str]) -> list[int]:
        """Returns the columns of the first of these headings that the header has, in the plural or numbered too."""
        for wanted in headings:
            pattern = re.compile(rf"{wanted}(e?s)?\d*")
            if columns := [column for column, name in enumerate(self.header) if pattern.fullmatch(heading(name))]:
                return columns
        return []

    def label_columns(self, headings: Sequence[str]) -> list[int]:
        """Returns the header's columns with one of these headings, or else all that may hold labels."""
        return [0] if len(self.header) < 2 else self.headed(headings) or self.content_columns()

    def label_cells(self, headings: Sequence[str] = ()) -> list[list[str]]:
        """Returns each row's cells in the `label_columns`. Unquoted separators may spill over the last column."""
        columns = self.label_columns(headings)
        if not columns:
            raise UsageError(f"No column of {self.path} ({join_first(self.header)}) holds labels; {_HEAD_IT}.")
        if not self.header and any(0 < self.columns_before_path < len(row.cells) for row in self.rows):
            raise UsageError(f"{self.path} has cells on both sides of its paths; {_HEAD_IT}.")
        if columns[-1] < len(self.header) - 1:
            self.check_width()
        else:
            columns += range(columns[-1] + 1, max(len(row.cells) for row in self.rows))
        return [row.filled(columns) for row in self.rows]

    def check_width(self) -> None:
        if row := next((row for row in self.rows if len(row.cells) > len(self.header)), None):
            raise UsageError(
                f"{self.where(row)}: it has more cells than the header; give every column a heading, and put a cell "
                "that holds the separator in double quotes."
            )


def read_table(path: Path, clips: bool) -> Table:
    """Reads a list file. With `clips`, a line may also name a folder of frames.

    Raises:
        UsageError: A line names no photo or video.
    """
    locate = partial(located, folder=path.parent, clips=clips)
    lines = [line for line in read_lines(path) if not is_comment(line) or locate(_first_name(line.text))]
    if not lines:
        return Table(path, [], [])
    separator = _separator(lines, locate)
    cut = [cells(line.text, separator) if separator else _at_spaces(line.text, locate) for line in lines]
    column = _path_column(cut[:_LINES_TO_JUDGE], locate)
    names = [_cell(row, column) for row in cut]
    others = [row[:column] + row[column + 1 :] for row in cut]
    rows = list(map(Row, lines, find_files(names, path, clips), others))
    first = _first_row(Table(path, [], rows), names, clips)
    if first:
        log.info("%s: took what is above line %d as a header.", path, lines[first].number)
    table = Table(path, others[first - 1] if first and len(cut[first - 1]) > 1 else [], rows[first:], column)
    if len(table.rows) == 1 and sum(bool(locate(word)) for word in re.split(r"[\s;,|]+", lines[-1].text)) > 2:
        raise UsageError(f"{table.where(table.rows[0])}: it names several files; put each on a line of its own.")
    return table if separator else _in_words(table)


def _first_row(table: Table, names: list[str], clips: bool) -> int:
    """Counts the lines above the first file, which are a title and a header. Each line below must name a file."""
    rows, exists = table.rows, os.path.exists if clips else os.path.isfile
    is_found = [bool(name) and exists(row.file) for row, name in zip(rows, names, strict=True)]
    first = next((at for at, row in enumerate(rows) if is_found[at] or MEDIA_NAME.search(row.line.text)), -1)
    if not any(is_found):
        raise UsageError(
            f"{table.where(rows[first])}: {quoted(rows[first].line.text)} names no file that exists, and nor does any "
            f"other line; write `path label` for each input, with paths relative to {table.path.resolve().parent}."
        )
    has_suffixes = any(map(MEDIA_NAME.search, names))
    while first and not has_suffixes and not _has_heading([names[first - 1], *rows[first - 1].cells]):
        first -= 1  # a missing file, which has no suffix to tell it from a header
    for row, name, found in islice(zip(rows, names, is_found, strict=True), first, None):
        if not found and (not name or (has_suffixes and _first_name(name) != name)):
            where = f"{table.where(row)}: {quoted(row.line.text)}"
            if MEDIA_NAME.search(row.line.text):
                raise UsageError(f"{where} has another separator than the other lines; use the same on each.")
            raise UsageError(f"{where} names no photo or video.")
    return first


def _has_heading(row: list[str]) -> bool:
    return any(_USUAL_HEADING.fullmatch(heading(cell)) for cell in row)


def _cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _first_name(text: str) -> str:
    """Returns a text up to the end of its first media suffix, or "" if it has none."""
    suffix = MEDIA_NAME.search(text)
    return text[: suffix.end()] if suffix else ""


def _separator(lines: list[Line], locate: Locate) -> str | None:
    """Returns what follows the names of the files, or else the separator that most lines hold. None means spaces."""
    following = (match["next"] for line in lines if (match := _AFTER_NAME.search(line.text)))
    votes = Counter(character if character in SEPARATORS else None for character in following)
    if votes:
        return None if votes.keys() == {"\t", None} else votes.most_common(1)[0][0]
    common = [each for each in SEPARATORS if 2 * sum(each in line.text for line in lines) >= len(lines)]
    is_spaced = "\t" not in common and locate(_cell(_at_spaces(lines[-1].text, locate), 0))
    return common[0] if common and not is_spaced else None


def _at_spaces(text: str, locate: Locate) -> list[str]:
    """Cuts a line after its longest start that is a file, or else after its first media suffix or its first word."""
    gaps = [gap.start() for gap in islice(re.finditer(r"\s+", text), _MAX_SPACES)]
    ends = (end for end in (len(text), *reversed(gaps)) if locate(unquoted(text[:end])))
    end = next(ends, 0) or len(_first_name(text)) or min(gaps, default=len(text))
    return [cell for cell in (unquoted(text[:end]), unquoted(text[end:])) if cell]


def _in_words(table: Table) -> Table:
    """Gives each word after the path a column, if the header has a word for each."""
    header = _cell(table.header, 0).split()
    rows = [row._replace(cells=row.cell(0).split()) for row in table.rows]
    return table._replace(header=header, rows=rows) if all(len(row.cells) == len(header) for row in rows) else table


def _path_column(sample: list[list[str]], locate: Locate) -> int:
    """Returns the column that names files: by what exists, else by suffixes, else by its heading, else the first."""

    def evidence(column: int) -> tuple[int, int, bool, bool]:
        names = [_cell(row, column) for row in sample]
        title = heading(names[0])
        is_headed = bool(_PATH_HEADING.fullmatch(title))
        suffixes = sum(bool(MEDIA_NAME.search(name)) for name in names)
        return sum(bool(locate(name)) for name in names), suffixes, is_headed and title != "id", is_headed

    return max(range(max(1, *map(len, sample))), key=evidence)
