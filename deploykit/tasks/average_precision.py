"""COCO's average precision (Lin et al. 2014), over objects of all sizes and 100 detections a class and image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deploykit.core.annotations import TrueBoxes
from deploykit.tasks.boxes import Found, matched

_LEAST_IOUS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_OF_A_CLASS = 100


class _ClassRecord(NamedTuple):
    """The detections of one class in all images, best first, and the objects that there are to find."""

    images: NDArray[np.intp]
    is_hit: NDArray[np.bool_]
    is_false: NDArray[np.bool_]
    images_of_objects: NDArray[np.intp]


class MatchedImages:
    """Detections matched with objects, once, so that AP can be computed for many resamplings of the images."""

    def __init__(self, found: Sequence[Found], truths: Sequence[TrueBoxes]) -> None:
        found = [_within_limit(each) for each in found]
        matches = [matched(own, truth, _LEAST_IOUS) for own, truth in zip(found, truths, strict=True)]
        self._count = len(found)
        scores = np.concatenate([each.scores for each in found])
        order = np.argsort(-scores, kind="stable")
        self._scores = scores[order]
        self._is_hit = np.hstack([each.is_hit for each in matches])[:, order]
        self._is_false = np.hstack([each.is_false for each in matches])[:, order]
        classes = np.concatenate([each.classes for each in found])[order]
        images = np.repeat(np.arange(len(found)), [len(each.scores) for each in found])[order]

        counted = [truth.classes[~truth.is_ignored] for truth in truths]
        true_classes = np.concatenate(counted)
        true_images = np.repeat(np.arange(len(truths)), [len(each) for each in counted])
        self.object_count = len(true_classes)
        self._classes: dict[int, _ClassRecord] = {}
        for index in np.unique(true_classes).tolist():
            columns = np.flatnonzero(classes == index)
            hits = np.flatnonzero(self._is_hit[:, columns].any(axis=0))
            columns = columns[: hits.max(initial=-1) + 1]  # what follows the last hit changes nothing
            self._classes[index] = _ClassRecord(
                images[columns],
                self._is_hit[:, columns],
                self._is_false[:, columns],
                true_images[true_classes == index],
            )

    def by_class(self, times_drawn: NDArray[np.int64] | None = None) -> dict[int, NDArray[np.float64]]:
        """For each class that has objects, its AP at each least IoU from 0.5 to 0.95."""
        weights = np.ones(self._count, np.int64) if times_drawn is None else times_drawn
        counts = {index: int(weights[record.images_of_objects].sum()) for index, record in self._classes.items()}
        return {index: _average_precision(self._classes[index], weights, n) for index, n in counts.items() if n}

    def mean(self, times_drawn: NDArray[np.int64] | None = None) -> float:
        """The mean over the classes and the least IoUs. NaN without objects."""
        each = list(self.by_class(times_drawn).values())
        return float(np.mean(each)) if each else np.nan

    def images_with(self, index: int) -> list[int]:
        return sorted(set(self._classes[index].images_of_objects.tolist()))

    def at_half_overlap(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The score of each detection that counts at an IoU of 0.5, and whether it is a hit."""
        counts = self._is_hit[0] | self._is_false[0]
        return self._scores[counts], self._is_hit[0, counts]


def _within_limit(found: Found) -> Found:
    is_kept = np.ones(len(found.classes), np.bool_)
    for index in np.flatnonzero(np.bincount(found.classes) > _MOST_OF_A_CLASS):
        is_kept[np.flatnonzero(found.classes == index)[_MOST_OF_A_CLASS:]] = False
    return found.picked(is_kept)


def _average_precision(record: _ClassRecord, weights: NDArray[np.int64], objects: int) -> NDArray[np.float64]:
    """The mean, over 101 recalls, of the best precision at that recall or a higher one."""
    own_weights = weights[record.images]
    hits = np.cumsum(record.is_hit * own_weights, axis=1)
    false = np.cumsum(record.is_false * own_weights, axis=1)
    precisions = hits / np.maximum(hits + false, 1)
    best_from_here = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    recalls_reached = np.searchsorted(_RECALLS, hits / objects, side="right")
    newly_reached = np.diff(recalls_reached, axis=1, prepend=0)
    return np.asarray((best_from_here * newly_reached).sum(axis=1) / len(_RECALLS))
