"""Tells from two sets of pixels whether padding is what makes them differ."""

import numpy as np
from numpy.typing import NDArray

from deploykit.spelling import flag

_SAME_LEVEL = 0.5


def padding_cause(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> str | None:
    """Returns advice if the front end pads otherwise than the transform. The photos must have no flat edges."""
    our_edges, their_edges = _flat_edges(ours), _flat_edges(theirs)
    if not their_edges:
        remedy = f"give {flag('resize')} or {flag('resize_to')}"
        return f"the front end pads and the transform does not; {remedy}" if our_edges else None
    if not ({"top", "bottom"} <= their_edges.keys() or {"left", "right"} <= their_edges.keys()):
        return "the transform pads on one side, and only padding that is centred is supported"
    colour = next(iter(their_edges.values()))
    pad_colour = flag("pad_colour", tuple(np.broadcast_to(colour, 3).tolist()))
    if not our_edges:
        return f"the transform pads; give {flag('letterbox', True)}" + (f" {pad_colour}" if any(colour) else "")
    if colour not in our_edges.values():
        return f"the padding has another colour; give {pad_colour}"
    return None


def _flat_edges(images: NDArray[np.float32]) -> dict[str, tuple[int, ...]]:
    """Returns the colour of each edge that has only one colour in some image."""
    images = images.reshape(-1, *images.shape[-3:])  # a clip's frames count as images
    edges = {"top": images[:, 0], "bottom": images[:, -1], "left": images[:, :, 0], "right": images[:, :, -1]}
    return {
        name: tuple(int(level) for level in np.rint(line[0]).clip(0, 255))
        for name, lines in edges.items()
        for line in lines
        if np.ptp(line, axis=0).max() < _SAME_LEVEL
    }
