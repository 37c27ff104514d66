"""Decides which frames of a fixed camera are too like the last answered one to need the network."""

from collections import deque
from typing import Literal

import numpy as np

from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.runtime.media.frames import Frame

Action = Literal["answer", "check", "reuse"]
"""A check answers a frame that looks still, and shows whether reusing would have been right."""

CHECK_DELAY = 16
"""A check takes effect so many frames later, when its answer is sure to be there. So every run skips the same."""

_CELL = 4  # pixels of the network's input: about the smallest thing that it can find
_TOLERANCE = 24.0  # levels of 255
_MIN_TOLERANCE = 3.0
_MAX_AGE_SECONDS = 1
_STILLS_FOR_A_CHECK = 20
_SECONDS_TO_DOUBLE = 20


class StillSkipper:
    """A frame is still if no cell of its thumbnail has changed by more than a tolerance.

    It is compared with the last frame that was answered, and not with its neighbour, so slow changes add up. Each
    check that fails halves the tolerance, which then grows back with time.
    """

    def __init__(self, spec: InputSpec, is_tiled: bool) -> None:
        self._spec = spec
        self._is_tiled = is_tiled
        self._tolerance = _TOLERANCE
        self._answered: Pixels | None = None
        self._answered_at = self._now = 0.0
        self._planned = self._stills = 0
        self._failures: deque[int] = deque()
        """For each failed check that is yet to take effect, how many frames had been recorded by then."""
        self.frames = self.reused = self.checks = self.agreed = 0

    def plan(self, frame: Frame) -> Action:
        """Takes each frame in turn, at most `CHECK_DELAY` ahead of `record`."""
        self._planned += 1
        interval, self._now = frame.start - self._now, frame.start
        self._tolerance = min(_TOLERANCE, self._tolerance * 2 ** min(interval / _SECONDS_TO_DOUBLE, 10))
        while self._failures and self._failures[0] + CHECK_DELAY <= self._planned:
            self._failures.popleft()
            self._tolerance = max(_MIN_TOLERANCE, self._tolerance / 2)

        thumbnail = frame.decoded.thumbnail(_CELL * self._shrinking(frame))
        action: Action = "answer"
        if self._is_still(thumbnail):
            self._stills += 1
            is_due = frame.start + interval - self._answered_at > _MAX_AGE_SECONDS + 1e-4  # the next would be late
            if not is_due and self._stills % _STILLS_FOR_A_CHECK:
                return "reuse"
            action = "check"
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

    def _shrinking(self, frame: Frame) -> float:
        if self._is_tiled:
            return 1
        source = frame.decoded.frame
        return max(1, min(source.height / self._spec.height, source.width / self._spec.width))

    def _is_still(self, thumbnail: Pixels) -> bool:
        if self._answered is None or self._answered.shape != thumbnail.shape:
            return False
        return bool(np.abs(thumbnail.astype(np.int16) - self._answered).max() <= self._tolerance)
