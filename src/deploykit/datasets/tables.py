"""Cuts the lines of a hand-made text file into cells."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from deploykit.textfiles import read_text

SEPARATORS = ("\t", ";", ",", "|")


class Line(NamedTuple):
    number: int
    text: str


def read_lines(path: Path) -> list[Line]:
    return lines_of(read_text(path))


def lines_of(whole: str) -> list[Line]:
    """All but comments, empty lines, a spreadsheet's empty rows, and Excel's `sep=` line."""
    lines = (Line(number, text.strip(" \xa0")) for number, text in enumerate(whole.split("\n"), 1))
    return [line for line in lines if not re.fullmatch(r'[\s;,|"]*|#(\s.*|#.*)?|"?sep=."?', line.text)]


def cells(text: str, separator: str) -> list[str]:
    """Follows CSV's quoting. Empty cells at the end are dropped."""
    row = [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    while row and not row[-1]:
        row.pop()
    return row


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def heading(cell: str) -> str:
    """A column's name in one spelling: `Class ID` and `class_id` are both `classid`."""
    return re.sub(r"[\W_]+", "", cell.casefold())
