"""Writes results to stdout and messages to stderr. File names and labels stay text in both."""

import csv
import json
import logging
import re
import sys
import traceback
from enum import StrEnum

from deploykit.errors import InputError, writing
from deploykit.host.progress import say
from deploykit.results import Result

# C0 and C1 controls, line separators, the marks that reorder text, and the stand-ins for undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class OutputFormat(StrEnum):
    table = "table"
    jsonl = "jsonl"
    csv = "csv"


def printable(text: str) -> str:
    """Spells out control characters and undecodable bytes, which a terminal would act on or choke on."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = {"WARNING": ("warning: ", "yellow"), "ERROR": ("error: ", "red")}.get(
            record.levelname, ("", "")
        )
        say(prefix + printable(record.getMessage()), style)
        if record.exc_info:
            for line in "".join(traceback.format_exception(record.exc_info[1])).splitlines():
                say(f"  {printable(line)}")


class ResultWriter:
    def __init__(self, format: OutputFormat, timeline: bool = False) -> None:
        self._format = format
        self._timeline = timeline
        self._csv = csv.writer(sys.stdout, lineterminator="\n")
        if format is OutputFormat.csv:
            self._csv.writerow(["input", "rank", "index", "label", "score", "error", *(["start", "end"] * timeline)])

    def write(self, outcome: Result | InputError) -> None:
        with writing("the results to stdout"):
            self._write(outcome)

    def _write(self, outcome: Result | InputError) -> None:
        if self._format is OutputFormat.jsonl:
            print(json.dumps(outcome.to_dict()))
        elif self._format is OutputFormat.csv:
            self._write_csv(outcome)
        elif isinstance(outcome, InputError):
            print(printable(f"{outcome.input}: error: {outcome.reason}"))
        else:
            span = "" if outcome.start is None else f", {outcome.start:g} s to {outcome.end:g} s"
            print(printable(outcome.input) + span + (f" ({len(outcome.frames)} frames)" if outcome.frames else ""))
            for entry in outcome.predictions:
                print(f"  {entry.score:7.4f}  {printable(entry.label)} [{entry.index}]")
        sys.stdout.flush()

    def _write_csv(self, outcome: Result | InputError) -> None:
        if isinstance(outcome, InputError):
            self._csv.writerow(
                [_cell(outcome.input), "", "", "", "", _cell(outcome.reason), *(["", ""] * self._timeline)]
            )
            return
        span = [outcome.start, outcome.end] * self._timeline
        for rank, entry in enumerate(outcome.predictions, 1):
            self._csv.writerow(
                [_cell(outcome.input), rank, entry.index, _cell(entry.label), f"{entry.score:.6g}", "", *span]
            )


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return printable(f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text)
