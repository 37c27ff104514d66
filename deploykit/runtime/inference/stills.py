"""Decides which frames of a fixed camera are too like the last answered one to need the network."""

from collections import deque
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.inputs import Pixels
from deploykit.runtime.media.frames import Frame
from deploykit.runtime.media.frontend import FrontEnd

Action = Literal["answer", "check", "reuse"]
"""A check answers a frame that looks still, and shows whether reusing would have been right."""

CHECK_DELAY = 16
"""A check takes effect so many frames later, when its answer is sure to be there. So every run skips the same."""

_CELL = 4  # pixels of the network's input: about the smallest thing that it can find
_TOLERANCE = 24.0  # levels of 255
_MIN_TOLERANCE = 1.5
_FOR_AN_EDGE = 4  # times the tolerance, where an edge has only moved to the next cell, as when a person sways
_MAX_AGE_SECONDS = 1
_STILLS_FOR_A_CHECK = 30  # at most, since the frame that is due after a second is checked too
_SECONDS_TO_DOUBLE = 5  # for each check that has failed so far
_MOST_SECONDS_TO_DOUBLE = 20


class StillSkipper:
    """A frame is still if no cell of its thumbnail has changed by more than a tolerance.

    It is compared with the last frame that was answered, and not with its neighbour, so slow changes add up. Each
    check that fails halves the tolerance, which then grows back, the more slowly the more have failed.
    """

    def __init__(self, frontend: FrontEnd) -> None:
        # Remembered, because a frame may have hundreds of tiles, and their framings are all made to read the first.
        self._shrinking = lru_cache(maxsize=1)(lambda size: frontend.framings([size])[0].shrinking)
        self._tolerance = _TOLERANCE
        self._answered: Pixels | None = None
        self._answered_at = self._now = 0.0
        self._planned = self._stills = self._seconds_to_double = 0
        self._failures: deque[int] = deque()
        """For each failed check that is yet to take effect, how many frames had been recorded by then."""
        self.frames = self.reused = self.checks = self.agreed = 0

    def plan(self, frame: Frame) -> Action:
        """Takes each frame in turn, at most `CHECK_DELAY` ahead of `record`."""
        self._planned += 1
        interval, self._now = frame.start - self._now, frame.start
        if self._seconds_to_double:
            self._tolerance = min(_TOLERANCE, self._tolerance * 2 ** min(interval / self._seconds_to_double, 10))
        while self._failures and self._failures[0] + CHECK_DELAY <= self._planned:
            self._failures.popleft()
            self._tolerance = max(_MIN_TOLERANCE, self._tolerance / 2)
            self._seconds_to_double = min(_MOST_SECONDS_TO_DOUBLE, self._seconds_to_double + _SECONDS_TO_DOUBLE)

        size = (frame.decoded.frame.height, frame.decoded.frame.width)
        thumbnail = frame.decoded.thumbnail(_CELL * max(1, self._shrinking(size)))
        action: Action = "answer"
        if self._is_still(thumbnail):
            self._stills += 1
            is_due = frame.start + interval - self._answered_at > _MAX_AGE_SECONDS + 1e-4  # the next would be late
            if not is_due and self._stills < _STILLS_FOR_A_CHECK:
                return "reuse"
            action, self._stills = "check", 0
        self._answered, self._answered_at = thumbnail, frame.start
        return action

    def record(self, action: Action, agrees: bool) -> None:
        """Takes what became of each planned frame in turn."""
        self.frames += 1
        self.reused += action == "reuse"
        if action == "check":
            self.checks += 1
            self.agreed += agrees
            if not agrees:
                self._failures.append(self.frames)

    def __str__(self) -> str:
        skipped = f"{self.reused:,} of {self.frames:,} frames ({self.reused / max(1, self.frames):.0%}) were skipped"
        return f"{skipped}; of {self.checks:,} more still ones that were checked, {self.agreed:,} had the same answer"

    def _is_still(self, thumbnail: Pixels) -> bool:
        if self._answered is None or self._answered.shape != thumbnail.shape:
            return False
        now, then = thumbnail.astype(np.int16), self._answered.astype(np.int16)
        change = np.abs(now - then).max()
        if self._tolerance < change <= _FOR_AN_EDGE * self._tolerance:
            change = max(_novelty(now, then), _novelty(then, now))
        return bool(change <= self._tolerance)


def _novelty(cells: NDArray[np.int16], other: NDArray[np.int16]) -> int:
    """Returns how far a cell lies outside the range of the nine at its place in the other thumbnail, at the most."""
    padded = np.pad(other, ((0, 0), (1, 1), (1, 1)), mode="edge")

    def of_nine(pick: np.ufunc) -> NDArray[np.int16]:
        rows = pick(pick(padded[:, :-2], padded[:, 1:-1]), padded[:, 2:])
        return np.asarray(pick(pick(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:]))

    return int(max((cells - of_nine(np.maximum)).max(), (of_nine(np.minimum) - cells).max()))
