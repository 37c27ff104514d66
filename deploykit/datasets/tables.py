"""Cuts a list file into a header and rows, each of which names a file relative to the list.

Separators, quoting and headers vary, and paths and labels may hold any of the separators. The files on disk settle
it: the right way to cut the lines is the one whose paths exist.
"""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

from deploykit.core.filetypes import MEDIA_SUFFIXES
from deploykit.datasets.text_rows import SEPARATORS, Line, cells, heading, is_comment, read_lines, unquoted
from deploykit.errors import UsageError, quoted

log = logging.getLogger(__name__)

Cut = Callable[[str], list[str]]
"""Cuts a line into cells."""
Locate = Callable[[str], Path | None]
"""Finds the file that a cell names, if it exists."""

_LINES_TO_JUDGE = 40
_MOST_SPACES = 64  # in one path
_PATH_HEADING = re.compile(r"(image|img|photo|video|clip|frame|file|input)?s?(file)?(path|name|id|dir|folder)?s?")
MEDIA_NAME = re.compile(rf"({'|'.join(map(re.escape, sorted(MEDIA_SUFFIXES)))})[\"']?(?=$|[\s;,|])", re.IGNORECASE)


class Row(NamedTuple):
    line: Line
    cells: list[str]
    path_cell: str
    file: Path | None
    """The file that `path_cell` names, or None if it does not exist."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    path: Path
    header: list[str]
    """The cells of the line above the first row, if there is one."""
    rows: list[Row]
    path_column: int

    def files(self) -> list[Path]:
        """Returns the file of each row. One that is missing is kept, so that it counts as failed."""
        return [row.file or self.path.parent / row.path_cell for row in self.rows]

    def holds_only_paths(self) -> bool:
        return all(len(row.cells) == 1 for row in self.rows)

    def other_columns(self) -> list[int]:
        """Returns the columns of the header, without that of the paths."""
        return [column for column in range(len(self.header)) if column != self.path_column]

    def where(self, row: Row) -> str:
        return f"{self.path}, line {row.line.number}"


def read_table(path: Path, clips: bool) -> Table:
    """Reads a list file. With `clips`, a line may also name a folder of frames.

    Raises:
        UsageError: A line names no photo or video.
    """
    locate = partial(located, folder=path.parent, clips=clips)
    lines = [line for line in read_lines(path) if not is_comment(line) or _starts_with_a_file(line, locate)]
    if not lines:
        return Table(path, [], [], 0)
    cut, path_column = _layout(lines, path, locate)
    rows = [_row(line, cut, path_column, locate) for line in lines]
    header, rows = _split_header(rows, path)
    if len(rows) == 1:
        _refuse_several_files(rows[0].line, path, locate)
    return Table(path, header, rows, path_column)


def _row(line: Line, cut: Cut, path_column: int, locate: Locate) -> Row:
    row_cells = cut(line.text)
    path_cell = row_cells[path_column] if path_column < len(row_cells) else ""
    return Row(line, row_cells, path_cell, locate(path_cell))


def _split_header(rows: list[Row], path: Path) -> tuple[list[str], list[Row]]:
    """Returns the cells of the header, if there is one, and the rows below it, which must all name a file."""
    suffixes = {row.file.suffix.lower() for row in rows if row.file}
    first = next(position for position, row in enumerate(rows) if _names_a_file(row, suffixes))
    header = []
    if first > 0:
        log.info("%s: took what is above line %d as a header.", path, rows[first].line.number)
        header = rows[first - 1].cells
    for row in rows[first:]:
        if not row.path_cell or not _names_a_file(row, suffixes):
            raise UsageError(f"{path}, line {row.line.number}: {quoted(row.line.text)} names no photo or video.")
    return header, rows[first:]


def _names_a_file(row: Row, existing_suffixes: set[str]) -> bool:
    """Tells an input from a header. A missing file is known by its likeness to those that exist."""
    if row.file or MEDIA_NAME.search(row.line.text):
        return True
    if _PATH_HEADING.fullmatch(heading(row.path_cell)):
        return False
    return PurePath(row.path_cell).suffix.lower() in existing_suffixes


def _refuse_several_files(line: Line, path: Path, locate: Locate) -> None:
    files = [word for word in re.split(r"[\s;,|]+", line.text) if locate(word)]
    if len(files) > 2:
        raise UsageError(f"{path}, line {line.number}: it names several files; put each on a line of its own.")


def located(cell: str, folder: Path, clips: bool) -> Path | None:
    """Finds the file that a cell names, also with Windows's separators and either Unicode form of accents."""
    exists = os.path.exists if clips else os.path.isfile  # pathlib's tests raise on a name that is too long
    for name in dict.fromkeys((cell, cell.replace("\\", "/"))):
        for spelling in dict.fromkeys((name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))):
            if spelling and exists(folder / spelling):
                return folder / spelling
    return None


def _cuts(locate: Locate) -> list[Cut]:
    """Returns each way to cut a line into cells."""
    return [*(partial(cells, separator=separator) for separator in SEPARATORS), partial(_at_spaces, locate=locate)]


def _starts_with_a_file(line: Line, locate: Locate) -> bool:
    return any(locate(cell) for cut in _cuts(locate) for cell in cut(line.text)[:1])


def _at_spaces(text: str, locate: Locate) -> list[str]:
    """Cuts a line into a path and a label, either of which may hold spaces."""
    end = _end_of_path(text, locate)
    return [cell for cell in (unquoted(text[:end]), unquoted(text[end:])) if cell]


def _end_of_path(text: str, locate: Locate) -> int:
    """Finds the end of the longest start that is a file, or else the last media extension, or else the first space."""
    gaps = [gap.start() for gap in islice(re.finditer(r"\s+", text), _MOST_SPACES)]
    for end in (len(text), *reversed(gaps)):
        if locate(unquoted(text[:end])):
            return end
    extensions = list(MEDIA_NAME.finditer(text))
    if extensions:
        return extensions[-1].end()
    return gaps[0] if gaps else len(text)


def _layout(lines: list[Line], path: Path, locate: Locate) -> tuple[Cut, int]:
    """Returns the cut and the column that give the most existing files in a sample of the lines."""
    sample = lines[:: max(1, len(lines) // _LINES_TO_JUDGE)]
    # Every cut fits a path that stands alone, so the few lines with tags must be in the sample.
    sample += islice((line for line in lines if PurePath(line.text).suffix not in MEDIA_SUFFIXES), _LINES_TO_JUDGE)
    votes: Counter[tuple[Cut, int]] = Counter()
    for cut in _cuts(locate):
        for line in sample:
            for column, cell in enumerate(cut(line.text)):
                if locate(cell):
                    votes[cut, column] += 1
    if not votes and len(lines) == 1 and not MEDIA_NAME.search(lines[0].text):
        raise UsageError(f"{path} holds only the line {quoted(lines[0].text)}; add a `path label` line for each input.")
    if not votes:
        line = next((line for line in lines if MEDIA_NAME.search(line.text)), lines[0])
        raise UsageError(
            f"{path}, line {line.number}: {quoted(line.text)} names no file that exists, and nor do the lines around "
            f"it; write `path label`, with paths relative to {path.resolve().parent}."
        )
    layout, _ = votes.most_common(1)[0]
    return layout
