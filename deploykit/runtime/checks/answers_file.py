"""The CSV file of a review. It is read anew before each change, so what a spreadsheet has added to it stays."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from deploykit.common.bundle.writer import locked
from deploykit.common.datasets.labels import ClassIndex
from deploykit.common.datasets.text_rows import SEPARATORS, cells, heading
from deploykit.common.host.scratch import write_atomically
from deploykit.common.host.textfiles import csv_cell, read_text
from deploykit.common.tasks.base import Task
from deploykit.errors import UsageError
from deploykit.runtime.checks.evidence import UNKNOWN, Classes, Truth

COLUMNS = ("input", "first", "second", "label")
NOTHING = "(none)"
_LARGEST_MEGABYTES = 100


@dataclass
class AnswersFile:
    path: Path
    above: str
    """A title above the header."""
    separator: str
    rows: list[list[str]]
    """The header comes first. The user may have moved the columns, or added some."""

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path, _LARGEST_MEGABYTES)
        for line in re.finditer(r"^.{1,1000}$", text, re.MULTILINE):
            for separator in SEPARATORS:
                if set(COLUMNS) <= set(map(heading, cells(line[0], separator))):
                    rows = csv.reader(
                        io.StringIO(text[line.start() :]), delimiter=separator, skipinitialspace=True, strict=True
                    )
                    try:
                        return cls(path, text[: line.start()], separator, list(rows))
                    except csv.Error as error:
                        raise UsageError(f"{path} is not valid CSV ({error}); check its quotes.") from error
        raise UsageError(
            f"{path} lacks the columns {', '.join(COLUMNS)}; name a file of `deploykit review`, or a new one."
        )

    @classmethod
    @contextmanager
    def changing(cls, path: Path) -> Iterator[Self]:
        """Yields the file, which may be new, and then saves it whole."""
        with locked(path.parent):
            is_new = not path.exists() or (path.is_file() and not path.stat().st_size)
            file = cls(path, "", ",", [list(COLUMNS)]) if is_new else cls.read(path)
            yield file
            text = io.StringIO()
            csv.writer(text, delimiter=file.separator, lineterminator="\n").writerows(file.rows)
            write_atomically(path.resolve(), (file.above + text.getvalue()).encode())

    def entries(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row's number in a spreadsheet, and its cells in the order of `COLUMNS`."""
        columns = self._columns()
        for number, row in enumerate(self.rows[1:], self.above.count("\n") + 2):
            entry = ["".join(row[column : column + 1]).strip() for column in columns]
            if entry[0] and heading(entry[0]) != COLUMNS[0]:
                yield number, entry

    def put(self, entries: Iterable[list[str]]) -> None:
        """Sets the row of each entry's input, or adds one."""
        columns = self._columns()
        rows = {key_of(row[columns[0]]): row for row in self.rows[1:] if len(row) > columns[0]}
        for entry in entries:
            if (row := rows.get(key_of(entry[0]))) is None:
                self.rows.append(row := [])
            row += [""] * (len(self.rows[0]) - len(row))
            for column, cell in zip(columns, entry, strict=True):
                row[column] = cell

    def _columns(self) -> list[int]:
        return [list(map(heading, self.rows[0])).index(column) for column in COLUMNS]


def key_of(cell: str) -> str:
    """Spells an input's name in one way. A spreadsheet may drop the quote that kept it from being a formula."""
    return cell.strip().removeprefix("'").strip()


class Spelling:
    """Writes classes into cells, and reads them back."""

    def __init__(self, task: Task) -> None:
        self._labels, self._index = task.classes.labels, ClassIndex(task.classes)
        self._has_tags = task.label_kind == "tags"

    def write(self, classes: Classes) -> str:
        return ", ".join(map(self._name, sorted(classes))) or NOTHING

    def read(self, cell: str, where: str) -> Classes:
        if cell == NOTHING:
            return frozenset()
        if self._has_tags:
            return frozenset(self._index.of_tags(cell, where))
        with_index = None if self._index.matches(cell) else re.search(r" \[(\d+)\]$", cell)
        return frozenset([self._index.of(f"index:{with_index[1]}" if with_index else cell, where)])

    def truth(self, first: str, second: str, label: str, where: str) -> Truth:
        """Reads a label, which names the classes or is one of four words. The name of a class goes before a word."""
        word = "" if self._index.matches(label) else label.casefold().strip("()")
        if word == "skip":
            return UNKNOWN
        if word == "other" and not self._has_tags:
            neither = self.read(first, where) | self.read(second, where)
            return Truth(among=neither) if len(neither) < len(self._labels) else UNKNOWN  # there is no other class
        return Truth(self.read({"first": first, "second": second}.get(word, label), where))

    def _name(self, index: int) -> str:
        """Adds the index where the name alone would not be read back as this class."""
        name = csv_cell(self._labels[index]).strip()
        with suppress(UsageError):
            if self.read(name, "") == {index} and (not self._has_tags or re.fullmatch(r"[\w .-]+", name)):
                return name
        return f"index:{index}" if self._has_tags else f"{name} [{index}]"
