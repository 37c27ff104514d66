"""Boxes with their classes and scores: suppressing duplicates, and pairing them with other boxes."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.geometry import Corners, areas, intersections, ious

_BLOCK = 128


class Found(NamedTuple):
    """What a detector found in one image, best first."""

    corners: Corners
    classes: NDArray[np.int64]
    scores: NDArray[np.float64]
    frame: int | None = None

    def picked(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> Self:
        return self._replace(corners=self.corners[rows], classes=self.classes[rows], scores=self.scores[rows])

    def from_score(self, min_score: float) -> Self:
        return self.picked(self.scores >= min_score)


NOTHING_FOUND = Found(np.empty((0, 4)), np.empty(0, np.int64), np.empty(0))


def non_max_suppression(
    detections: Found, iou_threshold: float | None, max_detections: int, agnostic: bool = False
) -> Found:
    """Drops each box that overlaps a better one by more than `iou_threshold`: one of its class, unless `agnostic`.

    It takes a block of boxes at a time and stops at `max_detections`, so the many weak boxes are seldom reached.
    """
    if iou_threshold is None or len(detections.scores) < 2:
        return detections.picked(np.arange(min(max_detections, len(detections.scores))))

    def overlap(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[np.bool_]:
        same_class = agnostic | (detections.classes[rows, None] == detections.classes[columns])
        return np.asarray(same_class & (ious(detections.corners[rows], detections.corners[columns]) > iou_threshold))

    kept = np.empty(0, np.intp)
    for start in range(0, len(detections.scores), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(detections.scores)))
        block = block[~overlap(block, kept).any(axis=1)]
        suppresses = np.triu(overlap(block, block), k=1)
        is_kept = np.ones(len(block), np.bool_)
        for row in np.flatnonzero(suppresses.any(axis=1)):
            if is_kept[row]:
                is_kept[suppresses[row]] = False
        kept = np.append(kept, block[is_kept])
        if len(kept) >= max_detections:
            break
    return detections.picked(kept[:max_detections])


class Matches(NamedTuple):
    """Each array has a row for each IoU threshold, and a column for each detection."""

    is_hit: NDArray[np.bool_]
    is_false: NDArray[np.bool_]
    """A detection on an object that is ignored is neither a hit nor false."""


def match_detections(found: Found, truth: TrueBoxes, iou_thresholds: NDArray[np.float64]) -> Matches:
    """Pairs detections with objects as COCO's evaluation does.

    From the best score down, each detection takes the free object of its class that it overlaps most. It takes an
    ignored object only if no other will do.
    """
    overlaps = ious(found.corners, truth.corners)
    inside = intersections(found.corners, truth.corners) / np.maximum(areas(found.corners), 1e-12)[:, None]
    overlaps = np.where(truth.is_crowd, inside, overlaps)
    overlaps[found.classes[:, None] != truth.classes] = -1

    levels = np.arange(len(iou_thresholds))
    is_hit = np.zeros((len(levels), len(found.scores)), np.bool_)
    is_false = ~is_hit
    is_free = np.ones((len(levels), len(truth.classes)), np.bool_)
    for row in np.flatnonzero((overlaps >= iou_thresholds.min()).any(axis=1)):
        fits = is_free & (overlaps[row] >= iou_thresholds[:, None])
        preference = np.where(fits, overlaps[row] + ~truth.is_ignored, -1)
        chosen = len(truth.classes) - 1 - preference[:, ::-1].argmax(axis=1)  # of equal ones, COCO takes the last
        has_match = fits[levels, chosen]
        is_hit[:, row] = has_match & ~truth.is_ignored[chosen]
        is_false[:, row] = ~has_match
        is_free[levels, chosen] &= ~has_match | truth.is_crowd[chosen]
    return Matches(is_hit, is_false)
