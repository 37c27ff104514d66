"""Boxes with their classes and scores: suppressing duplicates, and pairing them with other boxes."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.core.annotations import TrueBoxes
from deploykit.core.geometry import Corners, areas, intersections, ious


class Found(NamedTuple):
    """What a detector found in one image, best first."""

    corners: Corners
    classes: NDArray[np.int64]
    scores: NDArray[np.float64]
    frame: int | None = None

    def picked(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> Self:
        return self._replace(corners=self.corners[rows], classes=self.classes[rows], scores=self.scores[rows])

    def from_score(self, least: float) -> Self:
        return self.picked(self.scores >= least)


NOTHING_FOUND = Found(np.empty((0, 4)), np.empty(0, np.int64), np.empty(0))


def suppressed(found: Found, most_iou: float | None, most_boxes: int) -> Found:
    """Non-maximum suppression: drops each box that overlaps a better one of its class by more than `most_iou`."""
    waiting = np.arange(len(found.scores))
    if most_iou is None:
        return found.picked(waiting[:most_boxes])
    is_kept = np.zeros(len(waiting), np.bool_)
    for index in np.unique(found.classes):
        rows = waiting[found.classes == index]
        for _ in range(most_boxes):
            if not len(rows):
                break
            best, others = rows[:1], rows[1:]
            is_kept[best] = True
            rows = others[ious(found.corners[best], found.corners[others])[0] <= most_iou]
    return found.picked(waiting[is_kept][:most_boxes])


class Matches(NamedTuple):
    """Each array has a row for each least IoU, and a column for each detection."""

    is_hit: NDArray[np.bool_]
    is_false: NDArray[np.bool_]
    """A detection on an object that is ignored is neither a hit nor false."""


def matched(found: Found, truth: TrueBoxes, least_ious: NDArray[np.float64]) -> Matches:
    """Pairs detections with objects as COCO's evaluation does.

    From the best score down, each detection takes the free object of its class that it overlaps most. It takes an
    ignored object only if no other will do.
    """
    overlaps = ious(found.corners, truth.corners)
    inside = intersections(found.corners, truth.corners) / np.maximum(areas(found.corners), 1e-12)[:, None]
    overlaps = np.where(truth.is_crowd, inside, overlaps)
    overlaps[found.classes[:, None] != truth.classes] = -1

    levels = np.arange(len(least_ious))
    is_hit = np.zeros((len(levels), len(found.scores)), np.bool_)
    is_false = ~is_hit
    is_free = np.ones((len(levels), len(truth.classes)), np.bool_)
    for row in np.flatnonzero((overlaps >= least_ious.min()).any(axis=1)):
        fits = is_free & (overlaps[row] >= least_ious[:, None])
        preference = np.where(fits, overlaps[row] + ~truth.is_ignored, -1)
        chosen = len(truth.classes) - 1 - preference[:, ::-1].argmax(axis=1)  # of equal ones, COCO takes the last
        has_match = fits[levels, chosen]
        is_hit[:, row] = has_match & ~truth.is_ignored[chosen]
        is_false[:, row] = ~has_match
        is_free[levels, chosen] &= ~has_match | truth.is_crowd[chosen]
    return Matches(is_hit, is_false)
