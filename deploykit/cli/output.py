"""Writes results to stdout and messages to stderr. File names and labels stay text in both."""

import csv
import json
import logging
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from deploykit.common.host.progress import say
from deploykit.common.host.prompt_writer import PromptWriter
from deploykit.common.host.tables import table_lines
from deploykit.common.host.textfiles import csv_cell, printable
from deploykit.errors import InputError, writing
from deploykit.results import Result

if TYPE_CHECKING:
    from deploykit.common.bundle.manifest import Manifest

_PREFIX_AND_COLOUR = {"WARNING": ("warning: ", "yellow"), "ERROR": ("error: ", "red")}

OutputFormat = Literal["table", "jsonl", "csv"]


def print_text(*lines: object) -> None:
    """Prints lines that may hold file names and labels."""
    for line in lines:
        print(printable(str(line)))


def print_table(rows: Iterable[Sequence[str]], right_aligned: Collection[int] = ()) -> None:
    """Prints rows in aligned columns. The cells may hold file names and labels."""
    printable_rows = [list(map(printable, row)) for row in rows]
    for line in table_lines(printable_rows, right_aligned):
        print(line)


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix, colour = _PREFIX_AND_COLOUR.get(record.levelname, ("", ""))
        say(prefix + printable(record.getMessage()), colour)
        if record.exc_info:
            for line in "".join(traceback.format_exception(record.exc_info[1])).splitlines():
                say(f"  {printable(line)}")


class ResultWriter:
    """Prints each result as it comes, as its task words it. CSV also has the `added_columns` that the task lacks."""

    def __init__(self, format: OutputFormat, manifest: "Manifest", added_columns: Sequence[str] = ()) -> None:
        self._format = format
        self._task = manifest.make_task()
        self._columns = self._task.csv_columns
        self._last_columns = [column for column in added_columns if column not in self._columns]
        if len(manifest.variants) > 1:
            self._last_columns.append("variant")
        self._out = PromptWriter(sys.stdout)
        self._csv = csv.writer(self._out, lineterminator="\n")
        if format == "csv":
            self._csv.writerow(["input", *map(csv_cell, self._columns), "error", *self._last_columns])

    def write(self, outcome: Result | InputError) -> None:
        with writing("the results to stdout"):
            if self._format == "jsonl":
                self._out.write(json.dumps(outcome.to_dict()) + "\n")
            elif self._format == "csv":
                self._csv.writerows(self._csv_rows(outcome))
            else:
                self._out.write("".join(f"{printable(line)}\n" for line in self._text_lines(outcome)))

    def close(self) -> None:
        with writing("the results to stdout"):
            self._out.flush()

    def _csv_rows(self, outcome: Result | InputError) -> Iterator[list[object]]:
        """Yields the task's rows. An error gets a blank one, and so does a result in which nothing was found."""
        rows, error = (self._task.csv_rows(outcome), "") if isinstance(outcome, Result) else ([], outcome.reason)
        for position, row in enumerate(rows or [[_field(outcome, column) for column in self._columns]]):
            cells = zip(self._columns, row, strict=True)
            safe = [csv_cell(str(cell)) if column == "label" else cell for column, cell in cells]
            last_cells = (_field(outcome, column, position) for column in self._last_columns)
            yield [csv_cell(outcome.input), *safe, csv_cell(error), *last_cells]

    def _text_lines(self, outcome: Result | InputError) -> list[str]:
        if isinstance(outcome, InputError):
            return [f"{outcome.input}: error: {outcome.reason}"]
        heading = outcome.input
        if outcome.end is not None:
            heading += f", {outcome.start:g} s to {outcome.end:g} s"
        if outcome.frames and outcome.is_frame:
            heading += f", frame {outcome.frames[0]} at {outcome.start:.2f} s" + ", reused" * outcome.reused
        elif outcome.frames:
            heading += " (1 frame)" if len(outcome.frames) == 1 else f" ({len(outcome.frames)} frames)"
        if outcome.variant:
            heading += f", by the {outcome.variant} variant"
        return [heading, *(f"  {line}" for line in self._task.text_lines(outcome))]


def _field(outcome: Result | InputError, column: str, row: int = 0) -> object:
    """Returns a cell that does not come from the task. It is empty where the outcome has no such value."""
    if isinstance(outcome, InputError):
        return ""
    if column == "frame" and outcome.frames and outcome.is_frame:
        return outcome.frames[0]
    if column == "track" and outcome.predictions:
        return outcome.predictions[row].track
    return getattr(outcome, column) if column in ("start", "end", "variant", "reused") else ""
