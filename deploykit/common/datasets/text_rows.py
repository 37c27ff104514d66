"""Cuts the text of a list or a label file into lines and cells, or parses it as JSON."""

import csv
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from deploykit.common.host.textfiles import read_text
from deploykit.errors import UsageError

SEPARATORS = ("\t", ";", ",", "|")
_LONGEST_LINE = 10_000


class Line(NamedTuple):
    number: int
    text: str


def read_lines(path: Path) -> list[Line]:
    """Reads a file's lines. Comments are kept, since only the caller can tell one from a name that starts alike."""
    return lines_of(read_text(path, max_megabytes=1000), path)


def lines_of(whole: str, path: Path) -> list[Line]:
    """Numbers the lines of a text, and drops empty lines, a spreadsheet's empty rows and Excel's `sep=` line."""
    lines = [Line(number, text.strip(" \xa0")) for number, text in enumerate(whole.split("\n"), 1)]
    if long := next((line for line in lines if len(line.text) > _LONGEST_LINE), None):
        raise UsageError(
            f"{path}, line {long.number}: it has {len(long.text):,} characters, over the limit of {_LONGEST_LINE:,}; "
            "put each entry on a line of its own."
        )
    return [line for line in lines if not re.fullmatch(r'[\s;,|"]*|"?sep=."?', line.text)]


def is_comment(line: Line) -> bool:
    return re.match(r"#($|[\s#])", line.text) is not None


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} is nested too deeply, or holds an endless number; check the file.") from error


def cells(text: str, separator: str) -> list[str]:
    """Cuts a line at `separator`, following CSV's quoting. Empty cells at the end are dropped."""
    row = [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    while row and not row[-1]:
        row.pop()
    return row


def unquoted(text: str) -> str:
    """Strips the spaces and one pair of quotes around a cell."""
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace('""', '"') if is_quoted else text


def heading(cell: str) -> str:
    """Spells a column's name in one way: `Class ID` and `class_id` are both `classid`."""
    return re.sub(r"[\W_]+", "", cell.casefold())
