"""Finds the tensors in whatever a user's module returns, and picks one of them."""

import dataclasses
from collections.abc import Iterator, Mapping

from torch import Tensor

from deploykit.errors import ModelError

HeadPath = tuple[object, ...]
"""The keys and positions that lead to one tensor of a nested output. It is empty for a bare tensor."""


def heads_of(returned: object, path: HeadPath = ()) -> Iterator[tuple[HeadPath, Tensor]]:
    """Yields every tensor with its path, in order."""
    if isinstance(returned, Tensor):
        yield path, returned
    else:
        for key, part in _parts_of(returned).items():
            yield from heads_of(part, (*path, key))


def head_name(path: HeadPath) -> str:
    return ".".join(map(str, path)) or "0"


def tensor_at(returned: object, path: HeadPath) -> Tensor:
    """Raises ModelError if there is no tensor at `path`."""
    for key in path:
        parts = _parts_of(returned)
        if key not in parts:  # a model may return more in training, as Inception does
            raise ModelError(f"The model has no output {head_name(path)} while it trains; make it return the same.")
        returned = parts[key]
    if not isinstance(returned, Tensor):
        returned = next((tensor for _, tensor in heads_of(returned)), returned)
    if not isinstance(returned, Tensor):
        raise ModelError(f"The model returns a {type(returned).__name__}; only a tensor of values can be used.")
    return returned


def head_at(returned: object, path: HeadPath) -> Tensor:
    """The tensor at `path`, as one row of values for each input. Raises ModelError if it is not that."""
    returned = tensor_at(returned, path)
    if path[-1:] == ("last_hidden_state",) and returned.ndim == 3:  # a transformer's first token stands for the image
        returned = returned[:, 0]
    if not is_rows(returned):
        raise ModelError(
            f"The model returns {returned.dtype} of shape {tuple(returned.shape)}; a classifier or an embedding "
            "must return floats of shape (batch, values), a segmenter (batch, classes, height, width), and a "
            "detector `boxes` of (batch, candidates, 4) beside `scores` of (batch, candidates, classes)."
        )
    if returned.ndim < 2:
        return returned.reshape(-1, 1)
    return returned if returned.ndim == 2 else returned.flatten(1)


def is_rows(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and all(size == 1 for size in tensor.shape[2:])


def first_head(returned: object) -> Tensor:
    """The output named `logits`, or else the first."""
    paths = [path for path, _ in heads_of(returned)]
    return head_at(returned, ("logits",) if ("logits",) in paths else next(iter(paths), ()))


def _parts_of(returned: object) -> Mapping[object, object]:
    if isinstance(returned, Mapping):
        return returned
    if isinstance(returned, tuple | list):
        return dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    if dataclasses.is_dataclass(returned):
        return {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    return {}
