"""Writes results to stdout and messages to stderr. File names and labels stay text in both."""

import csv
import json
import logging
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import StrEnum

from deploykit.common.host.progress import say
from deploykit.common.host.prompt_writer import PromptWriter
from deploykit.common.host.tables import table_lines
from deploykit.errors import InputError, writing
from deploykit.results import Result

# C0 and C1 controls, line separators, the marks that reorder text, and the stand-ins for undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PREFIX_AND_COLOUR = {"WARNING": ("warning: ", "yellow"), "ERROR": ("error: ", "red")}


class OutputFormat(StrEnum):
    table = "table"
    jsonl = "jsonl"
    csv = "csv"


def printable(text: str) -> str:
    """Spells out control characters and undecodable bytes, which a terminal would act on or choke on."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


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
    """Prints each result as it comes. With `timeline`, CSV also has the start and end of each window.

    `vector_size` is the length of the embeddings, if the model gives those. CSV then has a column for each value.
    With `variants`, it also says which variant answered. With `boxes`, it has their corners and their frames.
    """

    def __init__(
        self,
        format: OutputFormat,
        timeline: bool = False,
        vector_size: int = 0,
        variants: bool = False,
        boxes: bool = False,
    ) -> None:
        self._format = format
        self._timeline = timeline
        self._variants = variants
        self._columns = [f"v{index}" for index in range(vector_size)] or ["rank", "index", "label", "score"]
        if boxes:
            self._columns += ["x0", "y0", "x1", "y1", "frame"]
        self._out = PromptWriter(sys.stdout)
        self._csv = csv.writer(self._out, lineterminator="\n")
        if format is OutputFormat.csv:
            self._write_row(["input", *self._columns, "error"], "start", "end", "variant")

    def write(self, outcome: Result | InputError) -> None:
        with writing("the results to stdout"):
            if self._format is OutputFormat.jsonl:
                self._out.write(json.dumps(outcome.to_dict()) + "\n")
            elif self._format is OutputFormat.csv:
                self._write_csv(outcome)
            else:
                self._out.write("".join(f"{line}\n" for line in _lines_for_reading(outcome)))

    def close(self) -> None:
        with writing("the results to stdout"):
            self._out.flush()

    def _write_csv(self, outcome: Result | InputError) -> None:
        name, blanks = _cell(outcome.input), [""] * len(self._columns)
        if isinstance(outcome, InputError):
            self._write_row([name, *blanks, _cell(outcome.reason)], "", "", "")
            return
        extras = (outcome.start, outcome.end, outcome.variant)
        if outcome.embedding is not None:
            self._write_row([name, *(f"{value:.8g}" for value in outcome.embedding), ""], *extras)
        elif not outcome.predictions:  # nothing reaches the threshold
            self._write_row([name, *blanks, ""], *extras)
        for rank, entry in enumerate(outcome.predictions, 1):
            cells = [name, rank, entry.index, _cell(entry.label), f"{entry.score:.6g}"]
            if entry.box:
                cells += [*entry.box, entry.frame]
            self._write_row([*cells, ""], *extras)

    def _write_row(self, cells: Sequence[object], start: object, end: object, variant: object) -> None:
        if self._timeline:
            cells = [*cells, start, end]
        if self._variants:
            cells = [*cells, variant]
        self._csv.writerow(cells)


def _lines_for_reading(outcome: Result | InputError) -> Iterator[str]:
    if isinstance(outcome, InputError):
        yield printable(f"{outcome.input}: error: {outcome.reason}")
        return
    heading = printable(outcome.input)
    if outcome.start is not None:
        heading += f", {outcome.start:g} s to {outcome.end:g} s"
    if outcome.frames:
        heading += " (1 frame)" if len(outcome.frames) == 1 else f" ({len(outcome.frames)} frames)"
    if outcome.variant:
        heading += f", by the {printable(outcome.variant)} variant"
    yield heading
    if outcome.embedding is not None:
        first = " ".join(f"{value:.4f}" for value in outcome.embedding[:6])
        yield f"  {len(outcome.embedding)} values: {first} ... (--format jsonl gives them all)"
    elif not outcome.predictions:
        yield "  nothing reaches the threshold"
    for entry in outcome.predictions:
        line = f"  {entry.score:7.4f}  {printable(entry.label)} [{entry.index}]"
        if entry.box:
            line += "  from {:.0f}, {:.0f} to {:.0f}, {:.0f}".format(*entry.box)
        if entry.frame is not None:
            line += f" in frame {entry.frame}"
        yield line


def _cell(text: str) -> str:
    """Makes text safe for CSV. A spreadsheet would run a cell that starts like a formula, so that gets a quote."""
    if text.lstrip().startswith(("=", "+", "-", "@")):
        text = f"'{text}"
    return printable(text)
