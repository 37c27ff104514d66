"""Finds the tensors in whatever a user's module returns, and picks one of them."""

import dataclasses
from collections.abc import Iterator, Mapping
from enum import Enum

from torch import Tensor

from deploykit.errors import ModelError
from deploykit.spelling import flag

HeadPath = tuple[object, ...]
"""The keys and positions that lead to one tensor of a nested output. It is empty for a bare tensor."""

Pooling = Enum("Pooling", ["FIRST_TOKEN", "MEAN"])
"""As the last step of a path, how a backbone's tokens or its feature map become one vector."""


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
    """Returns the tensor at `path`, or raises ModelError."""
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
    """Returns the tensor at `path`, as one row of values for each input. Raises ModelError if it is not that."""
    if path and isinstance(path[-1], Pooling):
        states = tensor_at(returned, path[:-1])  # tokens of (batch, tokens, values), or a feature map
        if path[-1] is Pooling.FIRST_TOKEN:
            return states[:, 0]
        return states.mean(dim=1 if states.ndim == 3 else (2, 3))
    returned = tensor_at(returned, path)
    if not is_rows(returned):
        raise ModelError(
            f"The model returns {returned.dtype} of shape {tuple(returned.shape)}; a classifier or an embedding "
            "must return floats of shape (batch, values), a segmenter (batch, classes, height, width), and a "
            "detector `boxes` of (batch, candidates, 4) beside `scores` of (batch, candidates, classes). "
            f"For measurements of any shape, give {flag('task', 'regression')}."
        )
    if returned.ndim < 2:
        return returned.reshape(-1, 1)
    return returned if returned.ndim == 2 else returned.flatten(1)


def is_rows(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and all(size == 1 for size in tensor.shape[2:])


def first_head(returned: object) -> Tensor:
    """Returns the output named `logits`, or else the first."""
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
