"""Pairs the candidates of two runs of a detector.

RT-DETR and its like take their queries by a top-k inside the network, so the least rounding changes their order.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

MOST_QUERIES = 1000
"""A detector with more candidates has one for each anchor, in a fixed order."""

_CLOSE_CALLS = 0.02  # of the candidates: rounding alone decides which are the last that a top-k takes

_Outputs: TypeAlias = dict[str, NDArray[np.float32]]


def comparable_candidates(actual: _Outputs, expected: _Outputs) -> tuple[_Outputs, _Outputs]:
    """Returns both in the expected order, without the last candidates, which the other run may not have taken.

    Where the order has changed, that is the weaker half: int8 replaces many of those, and no result shows it.
    """
    order = matching_order(actual, expected)
    count = order.shape[1]
    kept = count - int(count * (_CLOSE_CALLS if (order == np.arange(count)).all() else 0.5))
    reordered = {name: np.take_along_axis(each, order[:, :kept, None], axis=1) for name, each in actual.items()}
    return reordered, {name: each[:, :kept] for name, each in expected.items()}


def matching_order(actual: _Outputs, expected: _Outputs) -> NDArray[np.intp]:
    """Returns, for each input and each expected candidate, the position of its counterpart among the actual ones."""
    costs = sum(_squared_distances(values, actual[name]) for name, values in expected.items())
    return np.stack([_pairs(each) for each in np.nan_to_num(costs)])


def _squared_distances(rows: NDArray[np.float32], columns: NDArray[np.float32]) -> NDArray[np.float64]:
    """Measures each candidate of `rows` against each of `columns`, in units of the spread of the former."""
    first, second = rows.astype(np.float64), columns.astype(np.float64).mT
    squares = np.square(first).sum(axis=2, keepdims=True) + np.square(second).sum(axis=1, keepdims=True)
    distances: NDArray[np.float64] = squares - 2 * first @ second
    return distances / max(float(first.var(axis=1).sum(axis=1).mean()), 1e-12)


def _pairs(costs: NDArray[np.float64]) -> NDArray[np.intp]:
    """Pairs rows and columns one to one, the nearest first. They stay in place unless that halves the cost."""
    in_place = np.arange(len(costs))
    order, rows, columns = in_place.copy(), in_place, in_place
    while len(rows):
        left = costs[np.ix_(rows, columns)]
        nearest = left.argmin(axis=1)
        is_mutual = left.argmin(axis=0)[nearest] == np.arange(len(rows))
        order[rows[is_mutual]] = columns[nearest[is_mutual]]
        rows, columns = rows[~is_mutual], np.delete(columns, nearest[is_mutual])
    return order if 2 * costs[in_place, order].sum() < costs.trace() else in_place
