"""Names the files of `predict --draw` and `predict --masks`, so that no two inputs share one."""

import logging
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

from deploykit.cli.stdin import STDIN_NAME

log = logging.getLogger(__name__)

_LONGEST_STEM_BYTES = 230  # of the 255 of a file's name; the rest is for a number, a frame and a suffix
_ENDS_LIKE_A_FRAME = re.compile(r"(.*)\.\d{6,}", re.DOTALL)


class PictureNames:
    """A picture is called after its input, and a video's also after the frame: `clip.000042`.

    An input whose name is taken gets a number, as in `clip-2`. The names depend only on the order of the inputs, so a
    job that is resumed gives the same ones.
    """

    def __init__(self) -> None:
        self._stems: dict[str, str] = {}
        self._tries: Counter[str] = Counter()
        self._taken: set[str] = set()
        self._taken_for_frames: set[str] = set()
        """After an input `clip.000042.jpg` this holds `clip`, since a video of that name might meet it."""

    def of(self, input: str, frame: int | None = None) -> str:
        """Returns the name without a suffix."""
        if input not in self._stems:
            self._stems[input] = self._new_stem(input)
        return self._stems[input] if frame is None else f"{self._stems[input]}.{frame:06}"

    def _new_stem(self, input: str) -> str:
        own = "stdin" if input == STDIN_NAME else Path(input).stem[:_LONGEST_STEM_BYTES]
        while len(os.fsencode(own)) > _LONGEST_STEM_BYTES:
            own = own[:-1]
        while True:
            self._tries[_folded(own)] += 1
            number = self._tries[_folded(own)]
            stem = own if number == 1 else f"{own}-{number}"
            if self._take(_folded(stem)):
                break
        if number > 1:
            log.warning("An earlier input has the name of %s, so its pictures are called %s.", input, stem)
        return stem

    def _take(self, stem: str) -> bool:
        as_frame = _ENDS_LIKE_A_FRAME.fullmatch(stem)
        if stem in self._taken or stem in self._taken_for_frames or (as_frame and as_frame[1] in self._taken):
            return False
        self._taken.add(stem)
        if as_frame:
            self._taken_for_frames.add(as_frame[1])
        return True


def _folded(stem: str) -> str:
    """Normalises a name for file systems that tell neither cases apart, nor the two ways to write an accent."""
    return unicodedata.normalize("NFD", stem).casefold()
