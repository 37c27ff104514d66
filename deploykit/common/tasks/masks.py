"""From a segmenter's coarse logits to a class for each pixel, and what evaluation keeps of that."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.annotations import VOID, ClassMap, TrueMask
from deploykit.common.core.geometry import Framing
from deploykit.common.tasks.scores import Scores
from deploykit.errors import UsageError

_VALUES_AT_ONCE = 2**22


class _Neighbours(NamedTuple):
    """For each pixel along one axis: the two nearest cells of the logits, and the second one's weight."""

    first: NDArray[np.intp]
    second: NDArray[np.intp]
    weight: NDArray[np.float32]


def class_map(logits: Scores, framing: Framing) -> ClassMap:
    """Returns the best class of each source pixel, once logits of (classes, rows, columns) are enlarged bilinearly.

    That is `interpolate(logits, align_corners=False).argmax()` in PyTorch, without holding the enlarged logits.
    """
    cells = np.ascontiguousarray(np.moveaxis(logits, 0, -1))

    def band(rows: _Neighbours, columns: _Neighbours) -> ClassMap:
        return _across(_lerp(cells[rows.first], cells[rows.second], rows.weight[:, None, None]), columns)

    return _in_bands(band, logits.shape, framing)


def _in_bands(
    band: Callable[[_Neighbours, _Neighbours], ClassMap], shape: tuple[int, ...], framing: Framing
) -> ClassMap:
    """Fills a mask from logits of `shape`, a band of rows at a time. What the network did not see is void."""
    classes, height, width = shape
    row_centres, column_centres = framing.centres_in_input()
    rows, columns = _neighbours(row_centres, height), _neighbours(column_centres, width)
    result = np.empty(framing.source, np.int16)
    step = max(1, _VALUES_AT_ONCE // (classes * max(len(column_centres), width)))
    for start in range(0, len(result), step):
        lines = slice(start, start + step)
        result[lines] = band(_Neighbours(rows.first[lines], rows.second[lines], rows.weight[lines]), columns)
    result[(row_centres < 0) | (row_centres > 1)] = VOID
    result[:, (column_centres < 0) | (column_centres > 1)] = VOID
    return result


def enlarged(logits: Scores, height: int, width: int) -> Scores:
    """Enlarges logits of (classes, rows, columns) bilinearly, as `class_map` does."""
    if logits.shape[1:] == (height, width):
        return logits
    rows = _neighbours((np.arange(height) + 0.5) / height, logits.shape[1])
    columns = _neighbours((np.arange(width) + 0.5) / width, logits.shape[2])
    lines = _lerp(logits[:, :, columns.first], logits[:, :, columns.second], columns.weight)
    return _lerp(lines[:, rows.first], lines[:, rows.second], rows.weight[:, None])


def _across(lines: Scores, columns: _Neighbours) -> ClassMap:
    """Picks each column's class. One that wins in two neighbouring cells wins between them, so only borders blend."""
    winners = lines.argmax(axis=2).astype(np.int16)
    result = winners[:, columns.first]
    line, column = np.nonzero(result != winners[:, columns.second])
    left, right = lines[line, columns.first[column]], lines[line, columns.second[column]]
    result[line, column] = _lerp(left, right, columns.weight[column, None]).argmax(axis=1)
    return np.asarray(result)


def _lerp(first: Scores, second: Scores, weight: NDArray[np.float32]) -> Scores:
    return first + (second - first) * weight


def _neighbours(centres: NDArray[np.float64], cells: int) -> _Neighbours:
    places = np.clip(centres * cells - 0.5, 0, cells - 1)
    first = places.astype(np.intp)
    return _Neighbours(first, np.minimum(first + 1, cells - 1), (places - first).astype(np.float32))


class Borders(NamedTuple):
    """All that a mask needs of the logits: each cell's class, and the logits of those with a neighbour of another."""

    winners: Scores
    cells: Scores
    """For each row of `logits`, its cell's place in the flat grid, or -1 if the row is unused."""
    logits: Scores

    def class_map(self, framing: Framing) -> ClassMap:
        """Returns what `class_map` makes of the whole logits."""
        slots = np.full(self.winners.size + 1, -1, np.int32)
        slots[self.cells.astype(np.intp)] = np.arange(len(self.cells))
        grid = slots[:-1].reshape(len(self.winners), -1)
        return _in_bands(partial(self._band, grid), (self.logits.shape[1], *grid.shape), framing)

    def _band(self, slots: NDArray[np.int32], rows: _Neighbours, columns: _Neighbours) -> ClassMap:
        """Blends down and then across. Unless both cells are on a border, their class also wins between them."""
        is_border, winners = slots >= 0, self.winners.astype(np.int16)[rows.first]
        places = np.flatnonzero(is_border[rows.first] & is_border[rows.second])
        line, cell = np.divmod(places, slots.shape[1])
        above, below = (self.logits.take(slots[each[line], cell], axis=0) for each in (rows.first, rows.second))
        blended = _lerp(above, below, rows.weight[line, None])
        winners.flat[places] = blended.argmax(axis=1)

        result = winners.take(columns.first, axis=1)
        is_edge = (np.diff(places) == 1) & (cell[1:] > 0) & (np.diff(winners.flat[places]) != 0)
        edges = np.flatnonzero(is_edge)  # each is the left one of two neighbours in `blended`
        starts, stops = (np.searchsorted(columns.first, cell[edges], side) for side in ("left", "right"))
        left = edges.repeat(stops - starts)
        column = np.arange(len(left)) + (stops - (stops - starts).cumsum()).repeat(stops - starts)  # start to stop
        between = _lerp(blended[left], blended[left + 1], columns.weight[column, None])
        result[line[left], column] = between.argmax(axis=1)
        return result


class PixelCounts(NamedTuple):
    """For each class, in the last axis. Pixels whose label is void are not counted."""

    right: NDArray[np.int64]
    labelled: NDArray[np.int64]
    predicted: NDArray[np.int64]

    def ious(self, times_drawn: NDArray[np.int64] | None = None) -> dict[int, float]:
        """Returns the IoU of each class that the labels hold, from counts with a row for each input."""
        weights = np.ones(len(self.right), np.int64) if times_drawn is None else times_drawn
        right, labelled, predicted = (weights @ each for each in self)
        unions = labelled + predicted - right
        return {index: float(right[index] / unions[index]) for index in np.flatnonzero(labelled).tolist()}

    def miou(self, times_drawn: NDArray[np.int64] | None = None) -> float:
        each = list(self.ious(times_drawn).values())
        return float(np.mean(each)) if each else np.nan


def pixel_counts(predicted: ClassMap, truth: ClassMap, classes: int) -> PixelCounts:
    is_labelled = truth != VOID
    predicted, truth = predicted[is_labelled], truth[is_labelled]
    return PixelCounts(
        right=np.bincount(truth[predicted == truth], minlength=classes),
        labelled=np.bincount(truth, minlength=classes),
        predicted=np.bincount(predicted[predicted != VOID], minlength=classes),
    )


class PackedMasks:
    """The masks of an input's frames, compressed: a validation set's would otherwise take gigabytes."""

    def __init__(self, masks: ClassMap) -> None:
        self._shape = masks.shape
        self._data = zlib.compress(masks.tobytes(), level=1)
        self._counts: dict[TrueMask, PixelCounts] = {}

    def unpacked(self) -> ClassMap:
        return np.frombuffer(zlib.decompress(self._data), np.int16).reshape(self._shape)

    def counts_against(self, label: TrueMask, classes: int) -> PixelCounts:
        """Remembers the counts, since every metric needs them and reading a label is slow."""
        if label not in self._counts:
            predicted, truth = self.unpacked(), label.read()
            if predicted.shape != truth.shape:
                raise UsageError(f"{label} has the shape {truth.shape} and its image {predicted.shape}; resize one.")
            self._counts[label] = pixel_counts(predicted, truth, classes)
        return self._counts[label]
