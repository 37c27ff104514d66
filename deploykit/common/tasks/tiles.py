"""Joins what a network found in the tiles of one image: it merges boxes, and blends masks across the seams."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.annotations import ClassMap
from deploykit.common.core.geometry import Corners, Framing, areas, intersections
from deploykit.common.tasks.boxes import Found
from deploykit.common.tasks.masks import enlarged
from deploykit.common.tasks.scores import Scores

_WHOLE_INPUT = np.array([[0.0, 0, 1, 1]])
_EDGE = 0.02  # of a tile's side: a box that ends so near to a seam may go on beyond it
_SAME_OBJECT_IOU = 0.5
_INSIDE = 0.8  # a cut box with this fraction of its area in a larger one is a part of that
_PEER = 0.5  # a box with this fraction of the best one's score has a say in where the object lies


def merge_boxes(tiles: Sequence[Found], framings: Sequence[Framing], agnostic: bool) -> Found:
    """Returns one box for each object, best first.

    From the best score down, each box takes in those of other tiles that show its object. If a seam has cut it, it
    becomes the best of them that is whole, or else the box around all the pieces.
    """
    views = np.concatenate([framing.boxes_in_source(_WHOLE_INPUT) for framing in framings])
    shrinkings = np.array([framing.shrinking for framing in framings])
    neighbours = [np.flatnonzero(intersections(view[None], views)[0] > 0) for view in views]
    tiles = [
        _too_large_for(views[near[shrinkings[near] < own]], found)
        for own, near, found in zip(shrinkings, neighbours, tiles, strict=True)
    ]
    owners = np.repeat(np.arange(len(tiles)), [len(found.scores) for found in tiles])
    found = Found(
        np.concatenate([each.corners for each in tiles]),
        np.concatenate([each.classes for each in tiles]),
        np.concatenate([each.scores for each in tiles]),
    )
    order = np.argsort(-found.scores, kind="stable")
    found, owners = found.picked(order), owners[order]
    is_cut = _touches_a_seam(found.corners, views[owners], framings[0])
    partners = _partners(found, owners, views, neighbours, is_cut, agnostic)

    corners, is_free, kept = found.corners.copy(), np.ones(len(owners), np.bool_), []
    for best in range(len(owners)):
        if not is_free[best]:
            continue
        is_free[best], group = False, [best]
        for row in group:  # which grows along the pieces of a long object
            joined = [other for other in partners[row] if is_free[other]]
            is_free[joined] = False
            if is_cut[row]:
                group += [other for other in joined if found.scores[other] >= _PEER * found.scores[best]]
        whole = [row for row in group if not is_cut[row]]
        pieces = found.corners[[min(whole)] if whole else group]
        corners[best] = *pieces[:, :2].min(axis=0), *pieces[:, 2:].max(axis=0)
        kept.append(best)
    return found._replace(corners=corners).picked(np.array(kept, np.intp))


def _too_large_for(finer_views: Corners, found: Found) -> Found:
    """Drops the boxes of a shrunken tile that a finer one holds whole, and so has judged at the right scale."""
    inner = finer_views + _margins(finer_views) * (1, 1, -1, -1)
    is_held = (intersections(found.corners, inner) >= areas(found.corners)[:, None]).any(axis=1)
    return found.picked(np.flatnonzero(~is_held))


def _margins(views: Corners) -> Corners:
    return _EDGE * np.tile(views[:, 2:] - views[:, :2], 2)


def _touches_a_seam(corners: Corners, views: Corners, framing: Framing) -> NDArray[np.bool_]:
    height, width = framing.source
    is_seam = np.abs(views - (0, 0, width, height)) > 0.5
    return np.asarray((is_seam & (np.abs(corners - views) < _margins(views))).any(axis=1))


def _partners(
    found: Found,
    owners: NDArray[np.intp],
    views: Corners,
    neighbours: Sequence[NDArray[np.intp]],
    is_cut: NDArray[np.bool_],
    agnostic: bool,
) -> list[set[int]]:
    """Lists, for each box, those of other tiles that show the same object.

    Two boxes are compared only within the part of the image that both of their tiles see.
    """
    partners: list[set[int]] = [set() for _ in owners]
    rows_of = np.split(np.argsort(owners), np.cumsum(np.bincount(owners, minlength=len(views)))[:-1])
    for tile, (view, own) in enumerate(zip(views, rows_of, strict=True)):
        near = np.concatenate([own[:0], *(rows_of[other] for other in neighbours[tile] if other > tile)])
        near = near[intersections(view[None], found.corners[near])[0] > 0]
        shared = intersections(found.corners[own], found.corners[near])
        own_in_their_view = intersections(found.corners[own], views[owners[near]])
        theirs_in_view = intersections(view[None], found.corners[near])
        is_same = shared > _SAME_OBJECT_IOU * (own_in_their_view + theirs_in_view - shared)
        is_same |= is_cut[own, None] & ~is_cut[near] & (shared > _INSIDE * areas(found.corners[own])[:, None])
        if not agnostic:
            is_same &= found.classes[own, None] == found.classes[near]
        rows, columns = np.nonzero(is_same)
        for first, second in zip(own[rows].tolist(), near[columns].tolist(), strict=True):
            partners[first].add(second)
            partners[second].add(first)
    return partners


def blend_masks(tiles: Iterable[Scores], framings: Sequence[Framing]) -> ClassMap:
    """Returns the best class of each pixel, by the weighted sum of the logits of the tiles that hold it.

    The tiles come row by row. Only the sums that later tiles will add to are kept.
    """
    spec, (height, width) = framings[0].spec, framings[0].source
    next_top = _following({framing.window.top for framing in framings}, height)
    next_left = _following({framing.window.left for framing in framings}, width)
    weights = np.outer(_weights(spec.height), _weights(spec.width))
    mask = np.empty((height, width), np.int16)
    from_above: dict[int, Scores] = {}  # by the left edge of the tile
    from_the_left = None
    for logits, framing in zip(tiles, framings, strict=True):
        _, _, top, left = framing.window
        rows, columns = next_top[top] - top, next_left[left] - left
        sums = enlarged(logits, spec.height, spec.width) * weights
        if left and from_the_left is not None:
            sums[:, :, : from_the_left.shape[2]] += from_the_left
        sums, from_the_left = sums[:, :, :columns], sums[:, :, columns:]
        if top:
            sums[:, : from_above[left].shape[1]] += from_above[left]
        from_above[left] = sums[:, rows:].copy()
        mask[top : top + rows, left : left + columns] = sums[:, :rows].argmax(axis=0)
    return mask


def _following(starts: set[int], end: int) -> dict[int, int]:
    in_order = sorted(starts)
    return dict(zip(in_order, [*in_order[1:], end], strict=True))


def _weights(side: int) -> NDArray[np.float32]:
    """Falls steeply towards a tile's edges, where the network lacks the context that a neighbour has."""
    weights = np.sin(np.pi * (np.arange(side) + 0.5) / side) ** 10
    return np.asarray(weights + 1e-12, np.float32)  # or a corner's would be too small for float32
