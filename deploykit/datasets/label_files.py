"""Reads label files: one class name for each output, alone or beside its index or WordNet id, or as JSON."""

import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from deploykit.core.classes import Classes
from deploykit.datasets.labels import WHOLE_NUMBER, WORDNET_ID
from deploykit.datasets.text_rows import SEPARATORS, Line, cells, check_lengths, heading, is_comment, lines_of, unquoted
from deploykit.errors import UsageError, quoted
from deploykit.host.textfiles import read_text

log = logging.getLogger(__name__)

_LARGEST_MEGABYTES = 64
_MANY_LINES = 10  # so many names do not count from 1 without a gap by chance
_HEADER_LINES = 5  # a header is looked for among so many lines
_HEADING = re.compile(r"(class|label|category|display)?(e?s|names?|ids?|index|idx)?|synset|wnid")
_KEY_HEADING = re.compile(r"(class|label|category)?(id|index|idx)|synset|wnid")
_NAME_HEADING = re.compile(r"(class|label|category|display)?name|class|label|category")
_GAP = r"(?:\s*[\t;,|:]\s*|\s+)"
_LEADING = re.compile(rf"[\"']?(?P<key>\d+(?:\.0)?|{WORDNET_ID.pattern})[\"']?(?P<gap>{_GAP})(?P<name>.+)")
_TRAILING = re.compile(rf"(?P<name>.+?)(?P<gap>{_GAP})[\"']?(?P<key>\d+(?:\.0)?|{WORDNET_ID.pattern})[\"']?")


class _Entry(NamedTuple):
    line: int
    key: str
    """The index or WordNet id as it was written, or "" if the name stands alone."""
    name: str


def read_label_file(path: Path, count: int) -> Classes:
    """Reads the class names in a text, CSV or JSON file.

    Args:
        path: The label file.
        count: The number of the model's outputs.

    Returns:
        The classes, in the order of the outputs.

    Raises:
        UsageError: The file is malformed, or does not name each output once.
    """
    text = read_text(path, _LARGEST_MEGABYTES)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", '["', "[\n")):
        return _ordered(_json_entries(text, path), path, count)

    lines = [line for line in lines_of(text) if not is_comment(line)]
    written = [line.strip() for line in text.split("\n") if line.strip()]
    if len(lines) < len(written) and _is_alphabet(written, count):
        return Classes(labels=tuple(written))  # here `#` and `,` are classes, not a comment and an empty row
    if len(lines) > 1:
        check_lengths(lines, path)
    if entries := _table_entries(lines, path):
        return _ordered(entries, path, count)

    lines = [Line(line.number, line.text.strip().strip(";,|\t ")) for line in lines]
    lines = _without_header(lines, path, count)
    if len(lines) == 1 and count > 1:
        lines = _split_single_line(lines[0])
    check_lengths(lines, path)
    return _ordered(_text_entries(lines, path), path, count)


def _is_alphabet(names: list[str], count: int) -> bool:
    """Tells whether there is a name for each output, and most are single characters."""
    single_characters = [name for name in names if len(name) == 1]
    return len(names) == count and len(single_characters) > count / 2


def _without_header(lines: list[Line], path: Path, count: int) -> list[Line]:
    """Drops a header, and what is above it, if that leaves one line for each output."""
    for position, line in enumerate(lines[:_HEADER_LINES]):
        below = lines[position + 1 :]
        if _is_header(line.text) and len(below) == count:
            return below
    if lines and _is_header(lines[0].text):
        raise UsageError(
            f"{path}, line {lines[0].number}: {quoted(lines[0].text)} looks like a header, with "
            f"{len(lines) - 1} labels below it for {count} outputs; if it is a class, give the labels as a JSON list."
        )
    return lines


def _split_single_line(line: Line) -> list[Line]:
    """Cuts a line that holds all the labels, at the separator that gives the most cells."""
    row = max((cells(line.text, separator) for separator in SEPARATORS), key=len)
    return [Line(line.number, cell) for cell in row]


def _is_header(text: str) -> bool:
    return bool(heading(text)) and all(_HEADING.fullmatch(heading(cell)) for cell in re.split(r"[\s;,|]+", text))


def _table_entries(lines: list[Line], path: Path) -> list[_Entry]:
    """Reads a table whose header names an index column and a name column. Returns [] if there is no such header."""
    for position, line in enumerate(lines[:_HEADER_LINES]):
        for separator in SEPARATORS:
            headings = [heading(cell) for cell in cells(line.text, separator)]
            key_column = _find_column(headings, _KEY_HEADING)
            name_column = _find_column(headings, _NAME_HEADING)
            if key_column is None or name_column is None:
                continue
            entries = []
            for number, text in lines[position + 1 :]:
                row = cells(text, separator)
                if len(row) <= max(key_column, name_column) or not row[name_column]:
                    raise UsageError(f"{path}, line {number}: {quoted(text)} lacks its index or its name.")
                name = row[name_column]
                if name_column == len(headings) - 1:  # an unquoted name with commas spills over the last column
                    name = ", ".join(row[name_column:])
                entries.append(_Entry(number, row[key_column], name))
            return entries
    return []


def _find_column(headings: list[str], pattern: re.Pattern[str]) -> int | None:
    for column, name in enumerate(headings):
        if pattern.fullmatch(name):
            return column
    return None


def _text_entries(lines: list[Line], path: Path) -> list[_Entry]:
    """Reads one class from each line, with an index or WordNet id if the lines start or end with one."""
    for form, side in ((_LEADING, "start"), (_TRAILING, "end")):
        matches = {line: match for line in lines if (match := form.fullmatch(line.text))}
        entries = [_Entry(line.number, match["key"], unquoted(match["name"])) for line, match in matches.items()]
        only_spaces = all(not match["gap"].strip(" ") for match in matches.values())
        if not _may_be_indices(entries, len(lines)):
            continue
        if only_spaces and not _are_surely_indices(entries, len(lines), leading=form is _LEADING):
            log.info("%s: the numbers are kept in the names; to make them indices, set them off by a comma.", path)
            continue
        if odd := [line for line in lines if line not in matches]:
            raise UsageError(f"{path}, line {odd[0].number}: {quoted(odd[0].text)} has no index, unlike the others.")
        log.info("%s: took what is at the %s of each line as its class's index or WordNet id.", path, side)
        return entries
    return [_Entry(line.number, "", unquoted(line.text)) for line in lines]


def _may_be_indices(entries: list[_Entry], line_count: int) -> bool:
    """Tells indices from the numbers in names such as `747 jet` and `class 0`.

    Indices count the lines, and leave names that differ from each other.
    """
    keys = {entry.key for entry in entries if WORDNET_ID.fullmatch(entry.key) or float(entry.key) <= line_count}
    names = {entry.name for entry in entries}
    return min(len(keys), len(names)) > 0.6 * line_count


def _are_surely_indices(entries: list[_Entry], line_count: int, leading: bool) -> bool:
    """Judges numbers that only a space sets off, since names have those too: `Pixel 2`, `3 people`."""
    if any(WORDNET_ID.fullmatch(entry.key) for entry in entries):
        return True
    if len({entry.name for entry in entries}) < 0.9 * len(entries):
        return False
    numbers = [float(entry.key) for entry in entries]
    if 0 in numbers or line_count >= _MANY_LINES:
        return True
    if not leading or len(entries) < 3 or numbers != list(range(1, line_count + 1)):
        return False
    # In `1 door`, `2 doors`, `3 doors` the numbers count things: every name but the first is a plural.
    counts_things = all(entry.name.endswith("s") == (entry.key != "1") for entry in entries)
    return not counts_things


def _json_entries(text: str, path: Path) -> list[_Entry]:
    try:
        content: Any = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} is nested too deeply, or holds an endless number; give a list of names.") from error
    if isinstance(content, dict):
        content = content.get("id2label", content)
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return [_Entry(1, "", name) for name in content]
    if isinstance(content, dict) and all(isinstance(index, int) for index in content.values()):  # a class_to_idx
        return [_Entry(1, str(index), name) for name, index in content.items()]
    if isinstance(content, dict) and all(WHOLE_NUMBER.fullmatch(key) for key in content):
        return [_Entry(1, key, _json_name(value)) for key, value in content.items()]
    raise UsageError(f"{path} should hold a list of names, or an object of indices and names.")


def _json_name(value: object) -> str:
    """Takes the name from a plain value, or from the end of a list such as `["n01440764", "tench"]`."""
    if isinstance(value, list) and value:
        return str(value[-1])
    return str(value)


def _ordered(entries: list[_Entry], path: Path, count: int) -> Classes:
    """Puts the entries in the order of their indices, which count from 0 or 1. Others keep the file's order."""
    if len(entries) != count:
        raise UsageError(f"{path} holds {len(entries)} labels, but the model has {count} outputs.")
    if all(WORDNET_ID.fullmatch(entry.key) for entry in entries):
        aliases = tuple((entry.key, *entry.name.split(", ")) for entry in entries)
        return Classes(labels=tuple(entry.name for entry in entries), aliases=aliases)
    if not entries[0].key:
        return Classes(labels=tuple(entry.name for entry in entries))
    names: dict[int, str] = {}
    indices = [_index_of(entry) for entry in entries]
    first = 1 if sorted(indices) == list(range(1, count + 1)) else 0
    for entry, index in zip(entries, indices, strict=True):
        if index in names or not first <= index < first + count:
            raise UsageError(f"{path}, line {entry.line}: the index {entry.key} is repeated or not below {count}.")
        names[index] = entry.name
    return Classes(labels=tuple(names[index] for index in sorted(names)))


def _index_of(entry: _Entry) -> int:
    """Returns -1, which is out of every range, for a key that is not a whole number."""
    number = WHOLE_NUMBER.fullmatch(entry.key)
    return int(number[1]) if number else -1
