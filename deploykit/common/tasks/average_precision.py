"""COCO's average precision (Lin et al. 2014), over objects of all sizes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.tasks.boxes import Found, match_detections

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MAX_DETECTIONS_OF_A_CLASS = 100


class MatchedImages:
    """Detections matched with objects, once, so that AP can be computed for many resamplings of the images.

    There is one precision-recall curve for each IoU threshold and class. Only the detections that match an object
    are points of it; the many false ones enter through one running count that all the curves share.
    """

    def __init__(self, found: Sequence[Found], truths: Sequence[TrueBoxes]) -> None:
        found = [_within_limit(own, truth) for own, truth in zip(found, truths, strict=True)]
        matches = [match_detections(own, truth, _IOU_THRESHOLDS) for own, truth in zip(found, truths, strict=True)]
        counted = [truth.classes[~truth.is_ignored] for truth in truths]
        self._image_count = len(found)
        self._object_classes = np.concatenate(counted)
        self._object_images = np.repeat(np.arange(len(truths)), [len(each) for each in counted])
        self.object_count = len(self._object_classes)

        scores = np.concatenate([each.scores for each in found])
        classes = np.concatenate([each.classes for each in found])
        order = np.lexsort((-scores, classes))
        self._scores, classes = scores[order], classes[order]
        self._images = np.repeat(np.arange(len(found)), [len(each.scores) for each in found])[order]
        self._is_hit = np.hstack([each.is_hit for each in matches])[:, order]
        self._is_false = np.hstack([each.is_false for each in matches])[:, order]
        self._class_count = 1 + max(classes.max(initial=0), self._object_classes.max(initial=0))

        # The points lie curve by curve, and best first within each.
        levels, self._detections = np.nonzero(~self._is_false)
        self._point_is_hit = self._is_hit[levels, self._detections]
        self._point_images = self._images[self._detections]
        self._point_classes = classes[self._detections]
        self._curves = levels * self._class_count + self._point_classes
        self._first_points = np.searchsorted(self._curves, self._curves)
        self._first_detections = np.searchsorted(classes, self._point_classes)

    def by_class(self, times_drawn: NDArray[np.int64] | None = None) -> dict[int, NDArray[np.float64]]:
        """Returns, for each class that has objects, its AP at each IoU threshold from 0.5 to 0.95.

        AP is the mean, over 101 recalls, of the best precision at that recall or a higher one.
        """
        weights = np.ones(self._image_count, np.int64) if times_drawn is None else times_drawn
        objects = np.bincount(self._object_classes, weights[self._object_images], self._class_count)
        point_weights, points = weights[self._point_images], np.arange(len(self._curves))
        hit_weights = point_weights * self._point_is_hit
        hits = _sums(hit_weights, self._first_points, points)
        ignored = _sums(point_weights, self._first_points, points) - hits
        detections = _sums(weights[self._images], self._first_detections, self._detections)
        precisions = hits / np.maximum(detections - ignored, 1)

        # Each curve is lifted above the later ones, so that one running maximum serves them all.
        lift = -2 * self._curves
        best_from_here = np.maximum.accumulate((precisions + lift)[::-1])[::-1] - lift
        reached = np.searchsorted(_RECALLS, hits / np.maximum(objects, 1)[self._point_classes], side="right")
        newly_reached = np.where(self._first_points == points, reached, np.diff(reached, prepend=0))
        totals = np.bincount(self._curves, best_from_here * newly_reached, len(_IOU_THRESHOLDS) * self._class_count)
        by_level = totals.reshape(len(_IOU_THRESHOLDS), -1) / len(_RECALLS)
        return {index: by_level[:, index] for index in np.flatnonzero(objects).tolist()}

    def mean(self, times_drawn: NDArray[np.int64] | None = None) -> float:
        """Returns the mean over the classes and the IoU thresholds. NaN without objects."""
        each = list(self.by_class(times_drawn).values())
        return float(np.mean(each)) if each else np.nan

    def images_with(self, index: int) -> list[int]:
        return sorted(set(self._object_images[self._object_classes == index].tolist()))

    def at_half_overlap(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Returns the score of each detection that counts at an IoU of 0.5, and whether it is a hit."""
        counts = self._is_hit[0] | self._is_false[0]
        return self._scores[counts], self._is_hit[0, counts]


def _sums(values: NDArray[np.int64], firsts: NDArray[np.intp], lasts: NDArray[np.intp]) -> NDArray[np.int64]:
    """Sums the values from each first position to the last one beside it, inclusive."""
    running = np.concatenate([[0], np.cumsum(values)])
    return np.asarray(running[lasts + 1] - running[firsts])


def _within_limit(found: Found, truth: TrueBoxes) -> Found:
    """Keeps COCO's 100 detections of a class, unless the image holds more objects than so many could find."""
    is_kept = np.ones(len(found.classes), np.bool_)
    for index in np.flatnonzero(np.bincount(found.classes) > _MAX_DETECTIONS_OF_A_CLASS):
        if np.count_nonzero(truth.classes == index) <= _MAX_DETECTIONS_OF_A_CLASS:
            is_kept[np.flatnonzero(found.classes == index)[_MAX_DETECTIONS_OF_A_CLASS:]] = False
    return found.picked(is_kept)
