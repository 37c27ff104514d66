"""Cuts the lines of a text file into cells."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from deploykit.common.host.textfiles import read_text
from deploykit.errors import UsageError

SEPARATORS = ("\t", ";", ",", "|")
LONGEST_LINE = 10_000
_LARGEST_LIST_MEGABYTES = 1000


class Line(NamedTuple):
    number: int
    text: str


def read_lines(path: Path) -> list[Line]:
    """Reads a file's lines. Comments are kept, since only the caller can tell one from a name that starts alike."""
    lines = lines_of(read_text(path, _LARGEST_LIST_MEGABYTES))
    check_lengths(lines, path)
    return lines


def lines_of(whole: str) -> list[Line]:
    """Numbers the lines of a text, and drops empty lines, a spreadsheet's empty rows and Excel's `sep=` line."""
    lines = (Line(number, text.strip(" \xa0")) for number, text in enumerate(whole.split("\n"), 1))
    return [line for line in lines if not re.fullmatch(r'[\s;,|"]*|"?sep=."?', line.text)]


def is_comment(line: Line) -> bool:
    return re.match(r"#($|[\s#])", line.text) is not None


def check_lengths(lines: list[Line], path: Path) -> None:
    for number, text in lines:
        if len(text) > LONGEST_LINE:
            raise UsageError(
                f"{path}, line {number}: it has {len(text):,} characters, over the limit of {LONGEST_LINE:,}; "
                "put each entry on a line of its own."
            )


def cells(text: str, separator: str) -> list[str]:
    """Cuts a line at `separator`, following CSV's quoting. Empty cells at the end are dropped."""
    try:
        row = [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    except csv.Error:  # a cell is over the reader's limit, so this is not the separator
        return [text]
    while row and not row[-1]:
        row.pop()
    return row


def unquoted(text: str) -> str:
    """Strips the spaces and one pair of quotes around a cell."""
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    if not is_quoted:
        return text
    return text[1:-1].replace('""', '"')


def heading(cell: str) -> str:
    """Spells a column's name in one way: `Class ID` and `class_id` are both `classid`."""
    return re.sub(r"[\W_]+", "", cell.casefold())
