"""Label files: one class name for each output, alone or beside its index or WordNet id, or as JSON."""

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
_HEADING = re.compile(r"(class|label|category|display)?(e?s|names?|ids?|index|idx)?|synset|wnid")
_KEY_HEADING = re.compile(r"(class|label|category)?(id|index|idx)|synset|wnid")
_NAME_HEADING = re.compile(r"(class|label|category|display)?name|class|label|category")
_GAP = r"(?:\s*[\t;,|:]\s*|\s+)"
_LEADING = re.compile(rf"[\"']?(?P<key>\d+(?:\.0)?|{WORDNET_ID.pattern})[\"']?(?P<gap>{_GAP})(?P<name>.+)")
_TRAILING = re.compile(rf"(?P<name>.+?)(?P<gap>{_GAP})[\"']?(?P<key>\d+(?:\.0)?|{WORDNET_ID.pattern})[\"']?")


class _Entry(NamedTuple):
    line: int
    key: str
    name: str


def read_label_file(path: Path, count: int) -> Classes:
    """`count` is the number of the model's outputs."""
    text = read_text(path, _LARGEST_MEGABYTES)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", '["', "[\n")):
        return _ordered(_json_entries(text, path), path, count)
    lines = [line for line in lines_of(text) if not is_comment(line)]
    written = [line.strip() for line in text.split("\n") if line.strip()]
    if len(lines) < len(written) == count and sum(len(name) == 1 for name in written) > count / 2:
        return Classes(labels=tuple(written))  # an alphabet, in which `#` and `,` are classes
    if len(lines) > 1:
        check_lengths(lines, path)
    if entries := _table_entries(lines, path):
        return _ordered(entries, path, count)
    lines = [Line(line.number, line.text.strip().strip(";,|\t ")) for line in lines]
    headers = [position for position, line in enumerate(lines[:5]) if _is_header(line.text)]
    if after := [position for position in headers if len(lines) - position - 1 == count]:
        lines = lines[after[0] + 1 :]
    elif headers[:1] == [0]:
        raise UsageError(
            f"{path}, line {lines[0].number}: {quoted(lines[0].text)} looks like a header, with "
            f"{len(lines) - 1} labels below it for {count} outputs; if it is a class, give the labels as a JSON list."
        )
    if len(lines) == 1 and count > 1:  # all on one line
        row = max((cells(lines[0].text, separator) for separator in SEPARATORS), key=len)
        lines = [Line(lines[0].number, cell) for cell in row]
    check_lengths(lines, path)
    return _ordered(_text_entries(lines, path), path, count)


def _is_header(text: str) -> bool:
    return bool(heading(text)) and all(_HEADING.fullmatch(heading(cell)) for cell in re.split(r"[\s;,|]+", text))


def _table_entries(lines: list[Line], path: Path) -> list[_Entry]:
    """The rows of a table whose header names an index column and a name column. It may have others."""
    for position, line in enumerate(lines[:5]):
        for separator in SEPARATORS:
            names = [heading(cell) for cell in cells(line.text, separator)]
            key = next((column for column, name in enumerate(names) if _KEY_HEADING.fullmatch(name)), None)
            name = next((column for column, name in enumerate(names) if _NAME_HEADING.fullmatch(name)), None)
            if key is None or name is None:
                continue
            entries = []
            for number, text in lines[position + 1 :]:
                row = cells(text, separator)
                if len(row) <= max(key, name) or not row[name]:
                    raise UsageError(f"{path}, line {number}: {quoted(text)} lacks its index or its name.")
                entries.append(_Entry(number, row[key], ", ".join(row[name:]) if name == len(names) - 1 else row[name]))
            return entries
    return []


def _text_entries(lines: list[Line], path: Path) -> list[_Entry]:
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


def _may_be_indices(entries: list[_Entry], lines: int) -> bool:
    """`747 jet` and `class 0` are names. Indices count the lines, and leave names that differ."""
    counting = {entry.key for entry in entries if WORDNET_ID.fullmatch(entry.key) or float(entry.key) <= lines}
    return min(len(counting), len({entry.name for entry in entries})) > 0.6 * lines


def _are_surely_indices(entries: list[_Entry], lines: int, leading: bool) -> bool:
    """For numbers that only a space sets off, which names have too: `Pixel 2`, `3 people`."""
    if any(WORDNET_ID.fullmatch(entry.key) for entry in entries):
        return True
    if len({entry.name for entry in entries}) < 0.9 * len(entries):
        return False
    numbers = [float(entry.key) for entry in entries]
    if 0 in numbers or lines >= _MANY_LINES:
        return True
    counts_things = len(entries) < 3 or all(entry.name.endswith("s") == (entry.key != "1") for entry in entries)
    return leading and numbers == list(range(1, lines + 1)) and not counts_things


def _json_entries(text: str, path: Path) -> list[_Entry]:
    try:
        content: Any = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} is nested too deeply, or holds an endless number; give a list of names.") from error
    content = content.get("id2label", content) if isinstance(content, dict) else content
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return [_Entry(1, "", name) for name in content]
    if isinstance(content, dict) and all(isinstance(index, int) for index in content.values()):  # a class_to_idx
        return [_Entry(1, str(index), name) for name, index in content.items()]
    if isinstance(content, dict) and all(WHOLE_NUMBER.fullmatch(key) for key in content):
        return [
            _Entry(1, key, str(name[-1] if isinstance(name, list) and name else name)) for key, name in content.items()
        ]
    raise UsageError(f"{path} should hold a list of names, or an object of indices and names.")


def _ordered(entries: list[_Entry], path: Path, count: int) -> Classes:
    if len(entries) != count:
        raise UsageError(f"{path} holds {len(entries)} labels, but the model has {count} outputs.")
    if all(WORDNET_ID.fullmatch(entry.key) for entry in entries):
        aliases = tuple((entry.key, *entry.name.split(", ")) for entry in entries)
        return Classes(labels=tuple(entry.name for entry in entries), aliases=aliases)
    if not entries[0].key:
        return Classes(labels=tuple(entry.name for entry in entries))
    names: dict[int, str] = {}
    indices = [int(number[1]) if (number := WHOLE_NUMBER.fullmatch(entry.key)) else -1 for entry in entries]
    first = 1 if sorted(indices) == list(range(1, count + 1)) else 0
    for entry, index in zip(entries, indices, strict=True):
        if index in names or not first <= index < first + count:
            raise UsageError(f"{path}, line {entry.line}: the index {entry.key} is repeated or not below {count}.")
        names[index] = entry.name
    return Classes(labels=tuple(names[index] for index in sorted(names)))
