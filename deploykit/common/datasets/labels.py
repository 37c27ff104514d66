"""Turns what data calls a class (an index, a name, a WordNet id, a folder) into an output's index."""

import ast
import logging
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from deploykit.common.core.classes import BACKGROUND, Classes
from deploykit.errors import UsageError, did_you_mean, join_first, quoted

log = logging.getLogger(__name__)

WORDNET_ID = re.compile(r"n\d{8}")
WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0+)?")  # spreadsheets write 3 as 3.0
TRUTH_WORDS = {"false": 0, "no": 0, "true": 1, "yes": 1}
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*\)")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # how NumPy 2 prints the items of a list
_WORD = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(?!\w)|[^\s,;|]+""")
_NO_TAGS = ("nan", "none", "null", "na", "n/a", "set()", "-")
_MAX_WORDS = 24  # in a name with its synonyms


def _plain(name: str) -> str:
    """Spells a name in one way, so that `Guinea_Pig` equals `guinea pig`."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def label_text(label: object) -> str:
    """Returns an array's label as a list would write it."""
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def tag_words(text: str) -> list[re.Match[str]]:
    """Cuts a text, or a Python or JSON list, at spaces and separators. What is in quotes is one word."""
    if _BRACKETED.fullmatch(text):
        text = _NUMPY_SCALAR.sub(r"\1", text[1:-1])
    return list(_WORD.finditer(text))


def _text_of(words: list[re.Match[str]]) -> str:
    """Returns neighbouring words as they were written, without the quotes around a single one."""
    text = words[0].string[words[0].start() : words[-1].end()]
    if len(words) == 1 and text[0] in "'\"":
        with suppress(ValueError, SyntaxError):
            return str(ast.literal_eval(text))
    return text


class ClassIndex:
    """Looks up a model's classes by index, label or alias."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        # From the surest match to the loosest: labels as written, labels in any spelling, aliases.
        self._exact: dict[str, list[int]] = {}
        self._labels: dict[str, list[int]] = {}
        self._aliases: dict[str, list[int]] = {}
        self._tags: dict[str, set[int]] = {}
        for index, label in enumerate(classes.labels):
            self._exact.setdefault(label, []).append(index)
            self._labels.setdefault(_plain(label), []).append(index)
        for index, aliases in enumerate(classes.aliases):
            for alias in {_plain(alias) for alias in aliases}:
                self._aliases.setdefault(alias, []).append(index)

    def matches(self, name: str) -> list[int]:
        """Returns the indices of the classes that go by this name. `n01443537_goldfish` goes by its WordNet id."""
        return self._named(name) or self._marked(name)

    def _marked(self, text: str) -> list[int]:
        """Reads `index:2` and `name:2`, by which data says what it means where the labels are numbers."""
        mark, _, value = text.partition(":")
        if mark == "name":
            return self._named(value)
        number = WHOLE_NUMBER.fullmatch(value)
        if mark == "index" and number and 0 <= int(number[1]) < len(self._classes.labels):
            return [int(number[1])]
        return []

    def _named(self, name: str) -> list[int]:
        plain = _plain(name)
        wordnet = WORDNET_ID.match(plain)
        if wordnet and plain not in self._labels:
            plain = wordnet[0]
        return self._exact.get(name) or self._labels.get(plain) or self._aliases.get(plain) or []

    def of(self, text: str, where: str) -> int:
        """Returns the index of the class that a list or an array gives: by name, by index, or as `index:N` or `name:N`.

        Raises a UsageError that starts with `where` if `text` names no class, or could mean more than one.
        """
        if (truth := self._truth(text)) is not None:
            return truth
        number = WHOLE_NUMBER.fullmatch(text)
        if not number:
            return self.by_name(text, where)
        index = int(number[1])
        labelled_so = self._exact.get(str(index))
        if labelled_so and labelled_so != [index]:
            raise UsageError(
                f"{where}: {text} could be class index {index} or the class labelled {index}, which has index "
                f"{labelled_so[0]}; say which, by writing each label as text in the form index:{index} or name:{index}."
            )
        count = len(self._classes.labels)
        if not 0 <= index < count:
            raise UsageError(f"{where}: class {index} is outside the model's 0 to {count - 1}.")
        return index

    def of_tags(self, text: str, where: str) -> set[int]:
        """Returns the classes in a text such as `dog, guinea pig` or `['dog', 2]`, by the longest names that fit."""
        if text in self._tags:
            return self._tags[text]
        tags, words = set(), [] if text.casefold() in _NO_TAGS and not self.matches(text) else tag_words(text)
        while words:
            length = 1 if WORDNET_ID.match(words[0][0]) else min(len(words), _MAX_WORDS)  # an id fits any ending
            while length > 1 and not self.matches(_text_of(words[:length])):
                length -= 1
            name = _text_of(words[:length])
            if length > 1 and all(self.matches(word[0]) for word in words[:length]):
                log.warning("%s: took %s as one tag; if it is several, set them off by commas.", where, quoted(name))
            tags.add(self.of(name, where))
            words = words[length:]
        return self._tags.setdefault(text, tags)

    def of_folders(self, names: Sequence[str], root: Path) -> dict[str, int]:
        """Maps folders to class indices: by name where possible, and by sorted order only for a whole set."""
        count = len(self._classes.labels)
        if any(self.matches(name) for name in names):
            return {name: self.by_name(name, str(root / name)) for name in names}
        if all(name.isdecimal() or self._truth(name) is not None for name in names):
            return {name: self.of(name, str(root / name)) for name in names}
        if len(names) == count:
            log.warning("No class of %s is named like a label, so their sorted order gives the indices.", root)
            return {name: index for index, name in enumerate(names)}
        raise UsageError(
            f"The folders of {root} ({join_first(names)}) match none of the model's {count} labels "
            f"({join_first(self._classes.labels)}); sort the files into one folder for each label, "
            "or give a list of `path label` lines or a COCO file."
        )

    def _truth(self, text: str) -> int | None:
        """Reads yes as 1 and no as 0, for a model of two classes that has no such word among its names."""
        if len(self._classes.labels) != 2 or any(self._named(word) for word in TRUTH_WORDS):
            return None
        return TRUTH_WORDS.get(text.casefold())

    def by_name(self, name: str, where: str) -> int:
        """Returns the index of the one class that goes by `name`, or raises a UsageError that starts with `where`."""
        found = self.matches(name)
        if len(found) > 1:
            raise UsageError(f"{where}: {name!r} names classes {join_first(found)}; use an index or a WordNet id.")
        if not found:
            hint = did_you_mean(name, self._classes.labels)
            raise UsageError(
                f"{where}: the model has no class {quoted(name)}{hint}; "
                f"use one of its labels ({join_first(self._classes.labels)}) or an index."
            )
        return found[0]


def category_indices(categories: dict[int, str], used: set[int], classes: Classes, path: Path) -> dict[int, int]:
    """Maps a dataset's sorted ids to class indices: by name, or else by order if no name speaks against it."""
    count = len(classes.labels)
    first = 1 if classes.labels[0] == BACKGROUND and len(categories) < count else 0
    by_order = {key: position for position, key in enumerate(categories, first)}
    count -= first
    if tuple(categories.values()) == classes.labels[first:]:
        return by_order
    index = ClassIndex(classes)
    where = f"{path}, categories"
    by_name = {key: index.by_name(name, where) for key, name in categories.items() if index.matches(name)}
    unknown = [name for key, name in categories.items() if key in used and key not in by_name]
    if len(set(by_name.values())) == count or (classes.named and by_name and not unknown):
        if unknown:
            log.warning("%s: ignored the categories that the model lacks (%s).", path, join_first(unknown))
        return by_name
    if len(categories) == count and (not classes.named or by_name.items() <= by_order.items()):
        log.warning("The categories of %s are not named like the labels, so their ids give the order.", path)
        return by_order
    raise UsageError(
        f"{path} has {len(categories)} categories, of which {join_first(unknown or categories.values())} "
        f"match none of the model's {count} labels ({join_first(classes.labels)}); "
        "give the categories the labels' names."
    )
