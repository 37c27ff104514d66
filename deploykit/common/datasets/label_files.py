"""Reads label files: one class name for each output, alone or beside its index or WordNet id, or as JSON."""

import logging
import re
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.labels import WHOLE_NUMBER, WORDNET_ID
from deploykit.common.datasets.text_rows import Line, cells, heading, is_comment, lines_of, parse_json, unquoted
from deploykit.common.host.textfiles import read_text
from deploykit.errors import UsageError, quoted

log = logging.getLogger(__name__)

_MANY_LINES = 10  # so many different names are not numbered without a gap by chance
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
    text = read_text(path, max_megabytes=64)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", '["', "[\n")):
        return _json_entries(parse_json(text, path), path)
    written = [line.strip() for line in text.split("\n") if line.strip()]
    if len(written) == count and [len(line) for line in written].count(1) > len(written) / 2:
        return [_Entry(1, "", name) for name in written]  # an alphabet, in which `#` and `,` are classes

    lines = [line for line in lines_of(text, path) if not is_comment(line)]
    if not lines:
        return []
    separator = max("\t;,|", key=lines[0].text.count)
    if len(lines) == 1 and count != 1:  # all names in one row
        lines = [Line(lines[0].number, cell) for cell in cells(lines[0].text, separator)]
    if entries := _table_entries(lines, separator, path):
        return entries
    lines = [Line(line.number, line.text.strip(";,|\t ")) for line in lines]
    first = lines[0]
    if heading(first.text) and all(_HEADING.fullmatch(heading(word)) for word in re.split(r"[\s;,|]+", first.text)):
        del lines[0]
        if count not in (None, len(lines)):
            raise UsageError(
                f"{path}, line {first.number}: {quoted(first.text)} looks like a header, with {len(lines)} labels "
                f"below it for {count} outputs; if it is a class, {_AS_JSON}."
            )
    return _numbered_entries(lines, path) or [_Entry(line.number, "", unquoted(line.text)) for line in lines]


def _table_entries(lines: list[Line], separator: str, path: Path) -> list[_Entry]:
    """Reads a table whose first line heads an index column and a name column. Returns [] for any other."""
    headings = [heading(cell) for cell in cells(lines[0].text, separator)]
    key = next((column for column, title in enumerate(headings) if _KEY_HEADING.fullmatch(title)), None)
    name = next((column for column, title in enumerate(headings) if _NAME_HEADING.fullmatch(title)), None)
    if key is None or name is None:
        return []
    entries = []
    for number, text in lines[1:]:
        row = cells(text, separator)
        if len(row) <= max(key, name) or not row[name]:
            raise UsageError(f"{path}, line {number}: {quoted(text)} lacks its index or its name.")
        is_last = name == len(headings) - 1  # an unquoted name with commas spills over the last column
        entries.append(_Entry(number, row[key], ", ".join(row[name:]) if is_last else row[name]))
    return entries


def _numbered_entries(lines: list[Line], path: Path) -> list[_Entry]:
    """Reads lines that start or end with their index or WordNet id. Returns [] if they hold only names."""
    for form in _NUMBERED_FORMS:
        matches = {line: match for line in lines if (match := form.fullmatch(line.text))}
        if matches and _are_indices(matches, len(lines), path):
            if odd := next((line for line in lines if line not in matches), None):
                raise UsageError(
                    f"{path}, line {odd.number}: {quoted(odd.text)} has no index, unlike the others; add it, or "
                    f"{_AS_JSON}."
                )
            return [_Entry(line.number, match["key"], unquoted(match["name"])) for line, match in matches.items()]
    return []


def _are_indices(matches: dict[Line, re.Match[str]], count: int, path: Path) -> bool:
    """Tells indices from the numbers that names hold, as `Pixel 2`, `3 people` and `16:9` do."""
    keys, names = ([match[part] for match in matches.values()] for part in ("key", "name"))
    counting = {key for key in keys if WORDNET_ID.fullmatch(key) or float(key) <= count}
    # Most lines decide, so that a wrong one gets its error. In `class 0`, the number is all that tells names apart.
    count_lines = min(len(counting), len(set(names))) > 0.6 * count
    if any(match["separator"] for match in matches.values()):
        return count_lines or (len(names) == count and not any(name[0].isdigit() for name in names))
    if not count_lines or any(map(WORDNET_ID.fullmatch, keys)):
        return count_lines
    if len(set(names)) < 0.9 * len(names):
        return False
    if count >= _MANY_LINES:
        return True
    numbers, first = sorted(map(float, keys)), min(matches)
    if numbers[0] == 0 and not any(one.startswith(other) for one, other in permutations(names, 2)):
        log.warning("%s: took the number in %r as its class's index; if it is not, %s.", path, first.text, _AS_JSON)
        return True
    if numbers[0] == 0 or numbers == list(range(1, count + 1)):
        raise UsageError(
            f"{path}, line {first.number}: the number in {quoted(first.text)} may be an index or a part of the name; "
            f"write indices with a comma, as in `{keys[0]},{names[0]}`, or {_AS_JSON}, which keeps them whole."
        )
    return False


def _json_entries(content: object, path: Path) -> list[_Entry]:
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
