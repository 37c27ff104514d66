"""Reads label files: one class name for each output, alone or beside its index or WordNet id, or as JSON."""

import json
import logging
import re
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.labels import WHOLE_NUMBER, WORDNET_ID
from deploykit.common.datasets.text_rows import (
    SEPARATORS,
    Line,
    cells,
    check_lengths,
    heading,
    is_comment,
    lines_of,
    unquoted,
)
from deploykit.common.host.textfiles import read_text
from deploykit.errors import UsageError, quoted

log = logging.getLogger(__name__)

_LARGEST_MEGABYTES = 64
_MANY_LINES = 10  # so many different names are not numbered without a gap by chance
_HEADER_LINES = 5  # a header is looked for among so many lines
_HEADING = re.compile(r"(class|label|category|display)?(e?s|names?|ids?|index|idx)?|synset|wnid")
_KEY_HEADING = re.compile(r"(class|label|category)?(id|index|idx)|(pixel)?value|synset|wnid")
_NAME_HEADING = re.compile(r"(class|label|category|display)?name|class|label|category")
_KEY = rf"[\"']?(?P<key>\d+(?:\.0)?|{WORDNET_ID.pattern})[\"']?"
_GAP = r"(?:\s*(?P<separator>[\t;,|:])\s*|\s+)"
_NUMBERED_FORMS = (re.compile(rf"{_KEY}{_GAP}(?P<name>.+)"), re.compile(rf"(?P<name>.+?){_GAP}{_KEY}"))
_AS_JSON = "give the names as a JSON list"


class _Entry(NamedTuple):
    line: int
    key: str
    """The index or WordNet id as it was written, or "" if the name stands alone."""
    name: str


def read_label_file(path: Path, count: int) -> Classes:
    """Reads the names of a model's `count` outputs from a text, CSV or JSON file. Indices count from 0 or from 1.

    Raises:
        UsageError: The file is malformed or ambiguous, or does not name each output once.
    """
    entries = _entries(path, count)
    if len(entries) != count:
        raise UsageError(f"{path} holds {len(entries)} labels, but the model has {count} outputs.")
    if all(WORDNET_ID.fullmatch(entry.key) for entry in entries):
        aliases = tuple((entry.key, *entry.name.split(", ")) for entry in entries)
        return Classes(labels=tuple(entry.name for entry in entries), aliases=aliases)
    names = _by_index(entries, path)
    if max(names) - min(1, *names) >= count:
        raise UsageError(
            f"{path} has the index {max(names)} for {count} outputs; number them without gaps, or {_AS_JSON}."
        )
    return Classes(labels=tuple(names.values()))


def read_numbered_names(path: Path) -> dict[int, str]:
    """Reads a label file of any length, and maps each name's number, or else its position, to it."""
    return _by_index(_entries(path, None), path)


def _by_index(entries: list[_Entry], path: Path) -> dict[int, str]:
    names: dict[int, str] = {}
    for position, entry in enumerate(entries):
        number = WHOLE_NUMBER.fullmatch(entry.key or str(position))
        if not number or int(number[1]) < 0 or int(number[1]) in names:
            raise UsageError(f"{path}, line {entry.line}: the index {entry.key} is repeated, or is no number from 0.")
        names[int(number[1])] = entry.name
    return dict(sorted(names.items()))


def _entries(path: Path, count: int | None) -> list[_Entry]:
    text = read_text(path, _LARGEST_MEGABYTES)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", '["', "[\n")):
        return _json_entries(text, path)
    written = [line.strip() for line in text.split("\n") if line.strip()]
    if len(written) == count and [len(line) for line in written].count(1) > len(written) / 2:
        return [_Entry(1, "", name) for name in written]  # an alphabet, in which `#` and `,` are classes

    lines = [line for line in lines_of(text) if not is_comment(line)]
    if len(lines) == 1 and count != 1:
        row = max((cells(lines[0].text, separator) for separator in SEPARATORS), key=len)
        lines = [Line(lines[0].number, cell) for cell in row]
    check_lengths(lines, path)
    if entries := _table_entries(lines, path):
        return entries
    lines = _without_header([Line(line.number, line.text.strip(";,|\t ")) for line in lines], path, count)
    return _numbered_entries(lines, path) or [_Entry(line.number, "", unquoted(line.text)) for line in lines]


def _table_entries(lines: list[Line], path: Path) -> list[_Entry]:
    """Reads a table whose header names an index column and a name column. Returns [] if there is no such header."""
    for position, line in enumerate(lines[:_HEADER_LINES]):
        for separator in SEPARATORS:
            headings = [heading(cell) for cell in cells(line.text, separator)]
            keys = [column for column, name in enumerate(headings) if _KEY_HEADING.fullmatch(name)]
            names = [column for column, name in enumerate(headings) if _NAME_HEADING.fullmatch(name)]
            if not keys or not names:
                continue
            entries = []
            for number, text in lines[position + 1 :]:
                row = cells(text, separator)
                if len(row) <= max(keys[0], names[0]) or not row[names[0]]:
                    raise UsageError(f"{path}, line {number}: {quoted(text)} lacks its index or its name.")
                is_last = names[0] == len(headings) - 1  # an unquoted name with commas spills over the last column
                entries.append(_Entry(number, row[keys[0]], ", ".join(row[names[0] :]) if is_last else row[names[0]]))
            return entries
    return []


def _without_header(lines: list[Line], path: Path, count: int | None) -> list[Line]:
    """Drops a header, and what is above it, if that leaves one line for each output."""
    for position, line in enumerate(lines[:_HEADER_LINES]):
        if heading(line.text) and all(_HEADING.fullmatch(heading(word)) for word in re.split(r"[\s;,|]+", line.text)):
            if len(lines) - position - 1 == count or (count is None and position == 0):
                return lines[position + 1 :]
            if position == 0:
                raise UsageError(
                    f"{path}, line {line.number}: {quoted(line.text)} looks like a header, with {len(lines) - 1} "
                    f"labels below it for {count} outputs; if it is a class, {_AS_JSON}."
                )
    return lines


def _numbered_entries(lines: list[Line], path: Path) -> list[_Entry]:
    """Reads lines that start or end with their index or WordNet id. Returns [] if they hold only names."""
    for form in _NUMBERED_FORMS:
        matches = {line: match for line in lines if (match := form.fullmatch(line.text))}
        entries = [_Entry(line.number, match["key"], unquoted(match["name"])) for line, match in matches.items()]
        keys = {entry.key for entry in entries if WORDNET_ID.fullmatch(entry.key) or float(entry.key) <= len(lines)}
        # Most lines decide, so that a wrong one gets its error. In `class 0`, the number is all that tells names apart.
        are_indices = min(len(keys), len({entry.name for entry in entries})) > 0.6 * len(lines)
        if any(match["separator"] for match in matches.values()):
            are_indices |= len(entries) == len(lines) and not any(entry.name[:1].isdigit() for entry in entries)
        elif are_indices:
            are_indices = _are_indices_beside_a_space(entries, lines, path)
        if are_indices:
            if odd := next((line for line in lines if line not in matches), None):
                raise UsageError(
                    f"{path}, line {odd.number}: {quoted(odd.text)} has no index, unlike the others; add it, or "
                    f"{_AS_JSON}."
                )
            return entries
    return []


def _are_indices_beside_a_space(entries: list[_Entry], lines: list[Line], path: Path) -> bool:
    """Judges numbers that only a space sets off, since names have those too: `Pixel 2`, `3 people`."""
    names = [entry.name for entry in entries]
    if WORDNET_ID.fullmatch(entries[0].key):
        return True
    if len(set(names)) < 0.9 * len(names):
        return False
    if len(lines) >= _MANY_LINES:
        return True
    numbers = sorted(float(entry.key.lstrip("n")) for entry in entries)
    first = entries[0]
    example = quoted(next(line.text for line in lines if line.number == first.line))
    if numbers[0] == 0 and not any(one.startswith(other) for one, other in permutations(names, 2)):
        log.warning("%s: took the number in %s as its class's index; if it is not, %s.", path, example, _AS_JSON)
        return True
    if numbers[0] == 0 or numbers == list(range(1, len(lines) + 1)):
        raise UsageError(
            f"{path}, line {first.line}: the number in {example} may be an index or a part of the name; write indices "
            f"with a comma, as in `{first.key},{first.name}`, or {_AS_JSON}, which keeps them whole."
        )
    return False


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
    return str(value[-1] if isinstance(value, list) and value else value)
