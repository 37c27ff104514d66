"""Turns the text that follows a path in a list, such as `dog, guinea pig` or `['dog', 2]`, into class indices."""

import ast
import json
import logging
import re
from collections.abc import Sequence

from deploykit.core.classes import Classes
from deploykit.datasets.labels import WHOLE_NUMBER, WORDNET_ID, ClassIndex
from deploykit.errors import UsageError, quoted

log = logging.getLogger(__name__)

_BRACKETED = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*)\)")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # how NumPy 2 prints the items of a list
_PIECE = re.compile(r"""\s*(?:(?P<quoted>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(?!\w)|(?P<bare>[^,;|\t]+))""")
_NO_TAGS = ("nan", "none", "null", "na", "n/a", "set()", "-")
_MOST_PARTS = 12  # words in a name, or synonyms in a label


def pieces_of(text: str) -> list[str]:
    """Cuts a text at commas, semicolons, bars and tabs, after taking off a list's brackets and its items' quotes."""
    if bracketed := _BRACKETED.fullmatch(text):
        text = _NUMPY_SCALAR.sub(r"\1", bracketed[bracketed.lastindex or 0])
    pieces = []
    for match in _PIECE.finditer(text):
        if match["quoted"]:
            pieces.append(_string_value(match["quoted"]))
        else:
            pieces.append(match["bare"].strip())
    return [piece for piece in pieces if piece]


def _string_value(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        return str(json.loads(literal) if literal[0] == '"' else ast.literal_eval(literal))
    except (ValueError, SyntaxError):
        return literal[1:-1]


class TagReader:
    """Finds a model's classes in a text. Names may hold the separators, so the longest name that fits is taken."""

    def __init__(self, classes: Classes) -> None:
        self._index = ClassIndex(classes)
        self._known: dict[str, frozenset[int]] = {}

    def of(self, text: str, where: str) -> frozenset[int]:
        """Returns the indices of the classes in `text`, or raises a UsageError that starts with `where`."""
        if text not in self._known:
            self._known[text] = frozenset(self._index.of(name, where) for name in self._names(text, where))
        return self._known[text]

    def holds_several(self, text: str) -> bool:
        try:
            return len(self.of(text, "")) > 1
        except UsageError:
            return False

    def _names(self, text: str, where: str) -> list[str]:
        if self._is_class(text):
            return [text]
        if text.casefold() in _NO_TAGS:
            return []
        pieces = pieces_of(text)
        names = []
        for piece in self._grouped(pieces, ", ") or pieces:
            words = piece.split()
            if len(words) > 1 and self._is_class(piece) and all(self._index.matches(word) for word in words):
                log.warning("%s: took %s as one tag; if it is several, set them off by commas.", where, quoted(piece))
            names += self._grouped(words, " ") or [self._unknown_part(words)]
        return names

    def _is_class(self, name: str) -> bool:
        if WORDNET_ID.match(name) and re.search(r"[\s,;|]", name):  # the id would match whatever follows it
            return False
        return bool(self._index.matches(name))

    def _is_tag(self, parts: Sequence[str], joint: str) -> bool:
        is_index = len(parts) == 1 and WHOLE_NUMBER.fullmatch(parts[0]) is not None
        return is_index or self._is_class(joint.join(parts))

    def _grouped(self, parts: list[str], joint: str) -> list[str] | None:
        """Joins neighbouring parts so that each group is a tag. Returns None if that cannot be done."""
        from_here: dict[int, list[str]] = {len(parts): []}
        for start in reversed(range(len(parts))):
            for end in range(min(len(parts), start + _MOST_PARTS), start, -1):
                if end in from_here and self._is_tag(parts[start:end], joint):
                    from_here[start] = [joint.join(parts[start:end]), *from_here[end]]
                    break
        return from_here.get(0)

    def _unknown_part(self, words: list[str]) -> str:
        """Drops the words at either end that are tags, so that a message quotes the one that is not."""
        start, end = 0, len(words)
        while end - start > 1 and self._is_tag([words[start]], " "):
            start += 1
        while end - start > 1 and self._is_tag([words[end - 1]], " "):
            end -= 1
        return " ".join(words[start:end])
