"""Turns the text that follows a path in a list, such as `dog, guinea pig` or `['dog', 2]`, into class indices."""

import ast
import logging
import re
from contextlib import suppress

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.labels import WORDNET_ID, ClassIndex
from deploykit.errors import quoted

log = logging.getLogger(__name__)

_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*\)")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # how NumPy 2 prints the items of a list
_WORD = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(?!\w)|[^\s,;|]+""")
_NO_TAGS = ("nan", "none", "null", "na", "n/a", "set()", "-")
_MOST_WORDS = 24  # in a name with its synonyms


def tag_words(text: str) -> list[re.Match[str]]:
    """Cuts a text, or a Python or JSON list, at spaces and separators. What is in quotes is one word."""
    if _BRACKETED.fullmatch(text):
        text = _NUMPY_SCALAR.sub(r"\1", text[1:-1])
    return list(_WORD.finditer(text))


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

    def _names(self, text: str, where: str) -> list[str]:
        if text.casefold() in _NO_TAGS and not self._index.matches(text):
            return []
        names, words = [], tag_words(text)
        while words:
            # A WordNet id would match whatever follows it.
            length = 1 if WORDNET_ID.match(words[0][0]) else min(len(words), _MOST_WORDS)
            while length > 1 and not self._index.matches(_text_of(words[:length])):
                length -= 1
            names.append(_text_of(words[:length]))
            if length > 1 and all(self._index.matches(word[0]) for word in words[:length]):
                log.warning(
                    "%s: took %s as one tag; if it is several, set them off by commas.", where, quoted(names[-1])
                )
            words = words[length:]
        return names


def _text_of(words: list[re.Match[str]]) -> str:
    """Returns neighbouring words as they were written, without the quotes around a single one."""
    text = words[0].string[words[0].start() : words[-1].end()]
    if len(words) == 1 and text[0] in "'\"":
        with suppress(ValueError, SyntaxError):
            return str(ast.literal_eval(text))
    return text
