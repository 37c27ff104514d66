"""Turns what data calls a class (an index, a name, a WordNet id, a folder) into an output's index."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from deploykit.core.classes import Classes
from deploykit.errors import UsageError, did_you_mean, quoted, some

log = logging.getLogger(__name__)

WORDNET_ID = re.compile(r"n\d{8}")
WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0+)?")  # spreadsheets write 3 as 3.0


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


class ClassIndex:
    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        # From the surest match to the loosest: labels as written, labels in any spelling, aliases.
        self._exact: dict[str, list[int]] = {}
        self._labels: dict[str, list[int]] = {}
        self._aliases: dict[str, list[int]] = {}
        for index, label in enumerate(classes.labels):
            self._exact.setdefault(label, []).append(index)
            self._labels.setdefault(_plain(label), []).append(index)
        for index, aliases in enumerate(classes.aliases):
            for alias in {_plain(alias) for alias in aliases}:
                self._aliases.setdefault(alias, []).append(index)

    def matches(self, name: str) -> list[int]:
        """The classes that go by this name. `n01443537_goldfish` goes by its WordNet id."""
        plain = _plain(name)
        if wordnet := WORDNET_ID.match(plain):
            plain = plain if plain in self._labels else wordnet[0]
        return self._exact.get(name) or self._labels.get(plain) or self._aliases.get(plain) or []

    def of(self, text: str, where: str) -> int:
        """The class that a list or an array names. A number is an index."""
        count = len(self._classes.labels)
        if number := WHOLE_NUMBER.fullmatch(text):
            index = int(number[1])
            if (named := self._exact.get(str(index), [index])) != [index]:
                raise UsageError(
                    f"{where}: {text} could be class index {index} or the class labelled {index}, which has index "
                    f"{named[0]}; use class folders, or labels that are not numbers."
                )
            if not 0 <= index < count:
                raise UsageError(f"{where}: class {index} is outside the model's 0 to {count - 1}.")
            return index
        return self._only(text, where)

    def of_folders(self, names: Sequence[str], root: Path) -> dict[str, int]:
        """By name where that is possible, and by sorted order only for a whole set of classes."""
        count = len(self._classes.labels)
        known = [name for name in names if self.matches(name)]
        if not known and all(name.isdecimal() for name in names):
            return {name: self.of(name, str(root / name)) for name in names}
        if not known and len(names) == count:
            log.warning("No class of %s is named like a label, so their sorted order gives the indices.", root)
            return {name: index for index, name in enumerate(names)}
        if not known:
            raise UsageError(
                f"The {len(names)} folders of {root} ({some(names)}) match none of the model's {count} labels "
                f"({some(self._classes.labels)}); rename them, or use a list of `path index` lines."
            )
        return {name: self._only(name, str(root / name)) for name in names}

    def _only(self, name: str, where: str) -> int:
        found = self.matches(name)
        if len(found) > 1:
            raise UsageError(f"{where}: {name!r} names classes {some(found)}; use an index or a WordNet id.")
        if not found:
            hint = did_you_mean(name, self._classes.labels)
            raise UsageError(
                f"{where}: the model has no class {quoted(name)}{hint}; use one of its labels or an index."
            )
        return found[0]
