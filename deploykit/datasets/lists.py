"""List files: `path label` lines, with paths relative to the list.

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

from deploykit.core.classes import Classes
from deploykit.core.filetypes import MEDIA_SUFFIXES
from deploykit.datasets.labels import ClassIndex
from deploykit.datasets.text_rows import SEPARATORS, Line, cells, heading, is_comment, read_lines, unquoted
from deploykit.errors import UsageError, quoted

log = logging.getLogger(__name__)

Cut = Callable[[str], list[str]]
Locate = Callable[[str], Path | None]

_LINES_TO_JUDGE = 40
_MOST_SPACES = 64  # in one path
_PATH_HEADING = re.compile(r"(image|img|photo|video|clip|frame|file|input)?s?(file)?(path|name|id|dir|folder)?s?")
_LABEL_HEADINGS = ("label", "labels", "class", "target", "classindex", "classid", "labelid", "category", "classname")
_MEDIA_NAME = re.compile(rf"({'|'.join(map(re.escape, sorted(MEDIA_SUFFIXES)))})[\"']?(?=$|[\s;,|])", re.IGNORECASE)


def read_list(path: Path, classes: Classes | None, clips: bool = False) -> tuple[list[Path], list[int] | None]:
    """A file that is listed but missing is kept, so that it counts as failed. A list of paths alone has no labels.

    With `clips`, a line may also name a folder of frames.
    """
    locate = partial(_located, folder=path.parent, clips=clips)
    lines = [line for line in read_lines(path) if not is_comment(line) or _starts_with_a_file(line, locate)]
    if not lines:
        return [], None
    cut, column = _layout(lines, path, locate)
    rows = [(line, cut(line.text)) for line in lines]
    written = [row[column] if column < len(row) else "" for _, row in rows]
    found = [locate(cell) for cell in written]
    suffixes = {file.suffix.lower() for file in found if file}

    def names_a_file(position: int) -> bool:
        """A missing file is known by its likeness to those that exist."""
        cell = written[position]
        is_alike = PurePath(cell).suffix.lower() in suffixes and not _PATH_HEADING.fullmatch(heading(cell))
        return bool(found[position] or _MEDIA_NAME.search(rows[position][0].text) or is_alike)

    first = next(filter(names_a_file, range(len(rows))))
    if first:
        log.info("%s: took what is above line %d as a header.", path, rows[first][0].number)
    for position in range(first, len(rows)):
        if not written[position] or not names_a_file(position):
            line = rows[position][0]
            raise UsageError(f"{path}, line {line.number}: {quoted(line.text)} names no photo or video.")
    files = [file or path.parent / cell for file, cell in zip(found[first:], written[first:], strict=True)]
    above, rows = rows[:first], rows[first:]
    if len(rows) == 1 and sum(map(bool, map(locate, re.split(r"[\s;,|]+", rows[0][0].text)))) > 2:
        raise UsageError(f"{path}, line {rows[0][0].number}: it names several files; put each on a line of its own.")
    if classes is None or all(len(row) == 1 for _, row in rows):
        return files, None

    index = ClassIndex(classes)
    label_column, width = _label_column(above[-1][1] if above else [], rows, column, path)
    labels = []
    for line, row in rows:
        where = f"{path}, line {line.number}"
        if label_column >= len(row) or not row[label_column]:
            raise UsageError(f"{where}: {quoted(line.text)} has no label, or another separator than the other lines.")
        # An unquoted `tench, Tinca tinca` spills over the last column.
        spills = column < label_column == width - 1
        labels.append(index.of(", ".join(row[label_column:]) if spills else row[label_column], where))
    return files, labels


def _located(cell: str, folder: Path, clips: bool) -> Path | None:
    """Also as Windows writes separators, and in both ways that Unicode writes accents."""
    exists = os.path.exists if clips else os.path.isfile  # pathlib's tests raise on a name that is too long
    for name in dict.fromkeys((cell, cell.replace("\\", "/"))):
        for spelling in dict.fromkeys((name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))):
            if spelling and exists(folder / spelling):
                return folder / spelling
    return None


def _cuts(locate: Locate) -> list[Cut]:
    """Each way to cut a line into cells."""
    return [*(partial(cells, separator=separator) for separator in SEPARATORS), partial(_at_spaces, locate=locate)]


def _starts_with_a_file(line: Line, locate: Locate) -> bool:
    return any(locate(cell) for cut in _cuts(locate) for cell in cut(line.text)[:1])


def _at_spaces(text: str, locate: Locate) -> list[str]:
    """Cuts where what comes before is a file or, failing that, after a media file's extension."""
    ends = [gap.start() for gap in islice(re.finditer(r"\s+", text), _MOST_SPACES)]
    end = next((end for end in (len(text), *ends[::-1]) if locate(unquoted(text[:end]))), None)
    if end is None:
        end = max((name.end() for name in _MEDIA_NAME.finditer(text)), default=ends[0] if ends else len(text))
    return [cell for cell in (unquoted(text[:end]), unquoted(text[end:])) if cell]


def _layout(lines: list[Line], path: Path, locate: Locate) -> tuple[Cut, int]:
    """How to cut a line, and which cell then holds the path."""
    sample = lines[:: max(1, len(lines) // _LINES_TO_JUDGE)]
    votes = Counter(
        (cut, column)
        for cut in _cuts(locate)
        for line in sample
        for column, cell in enumerate(cut(line.text))
        if locate(cell)
    )
    if not votes:
        line = next((line for line in lines if _MEDIA_NAME.search(line.text)), lines[0])
        raise UsageError(
            f"{path}, line {line.number}: {quoted(line.text)} names no file that exists, and nor do the lines around "
            f"it; write `path label`, with paths relative to {path.resolve().parent}."
        )
    return votes.most_common(1)[0][0]


def _label_column(header: list[str], rows: list[tuple[Line, list[str]]], column: int, path: Path) -> tuple[int, int]:
    """Which cell holds the label, and how many cells a row has."""
    names = [heading(cell) for cell in header]
    for wanted in _LABEL_HEADINGS:
        if wanted in names and names.index(wanted) != column and len(names) > 1:
            return names.index(wanted), len(names)
    filled = {position for _, row in rows for position, cell in enumerate(row) if cell} - {column}
    only_words_beyond = all(not cell[:1].isdigit() for _, row in rows for cell in row[1:])
    if len(filled) == 1 or (column == 0 and len(names) <= 2 and only_words_beyond):
        return min(filled), min(filled) + 1
    line = next(line for line, row in rows if len(row) > 2)
    raise UsageError(f"{path}, line {line.number}: several columns could be the label; head the right one `label`.")
