"""Writes the response of the Open Inference Protocol. A mask has millions of values, so call it from a thread."""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.tensor_names import DECISIONS_NAME
from deploykit.common.tasks.scores import best_classes
from deploykit.runtime.serving.budgets import Allowance
from deploykit.runtime.serving.tensors import HEADER_LENGTH, InferenceRequest, Output, with_length

Row = Mapping[str, NDArray[Any]]
"""The tensors for one input, by name and without the batch axis."""

_FILLER = -1
_VALUE_BYTES = 4
_VALUES_AT_ONCE = 2**14  # no other thread runs while they become text


def respond(
    request: InferenceRequest,
    outputs: Sequence[Output],
    rows: Sequence[Row],
    labels: Sequence[str],
    about: Mapping[str, Any],
    allowance: Allowance,
) -> tuple[memoryview, dict[str, str]]:
    """Returns the body and the headers of the response, whose fields are those of `about` and the `outputs`."""
    body = io.BytesIO()

    def write(piece: bytes) -> None:
        allowance.take(len(piece))
        body.write(piece)

    blobs = []
    write(_left_open(about) + b',"outputs":[')
    for position, output in enumerate(outputs):
        if count := output.parameters.classification:
            arrays = [np.array(_best_as_text(row, output.name, count, labels), object) for row in rows]
        else:
            arrays = [row[output.name] for row in rows]
        shape = [len(arrays), *np.max([array.shape for array in arrays], axis=0).tolist()]
        allowance.take(0, to_come=_VALUE_BYTES * prod(shape))  # filling up a wide mask and a tall one takes far more
        entry = {"name": output.name, "datatype": "BYTES" if count else "FP32", "shape": shape}
        write(b"," if position else b"")
        if request.wants_binary(output):
            blobs.append(_pieces(arrays, shape))
            size = sum(len(_as_binary(each)) for each in arrays) if count else _VALUE_BYTES * prod(shape)
            write(_left_open(entry | {"parameters": {"binary_data_size": size}}))
        else:
            write(_left_open(entry))
            _write_data(_pieces(arrays, shape), write)
        write(b"}")
    write(b"]}")
    if not blobs:
        return body.getbuffer(), {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(body.tell())}
    for pieces in blobs:
        for piece in pieces:
            write(_as_binary(piece))
    return body.getbuffer(), headers


def _left_open(fields: Mapping[str, Any]) -> bytes:
    """Returns a JSON object without its closing brace."""
    return json.dumps(fields).encode()[:-1]


def _write_data(pieces: Iterator[NDArray[Any]], write: Callable[[bytes], None]) -> None:
    start = b',"data":['
    for piece in pieces:
        write(start + json.dumps(piece.tolist(), separators=(",", ":")).encode()[1:-1])
        start = b","
    write(b"]")


def _pieces(arrays: Sequence[NDArray[Any]], shape: Sequence[int]) -> Iterator[NDArray[Any]]:
    """Yields the values of the tensor in order, a few at a time. Rows that are smaller than its shape are filled up."""
    for array in arrays:
        lacking = [(0, side - own) for side, own in zip(shape[1:], array.shape, strict=True)]
        values = np.pad(array, lacking, constant_values=_FILLER).ravel() if np.any(lacking) else array.ravel()
        for start in range(0, len(values), _VALUES_AT_ONCE):
            yield values[start : start + _VALUES_AT_ONCE]


def _best_as_text(row: Row, name: str, count: int, labels: Sequence[str]) -> list[str]:
    """Writes the best classes as Triton's classification extension does: `score:index:label`.

    The classes that the threshold has decided on come first, as in `predict`.
    """
    scores = row[name]
    order = best_classes(scores[None], len(scores) if DECISIONS_NAME in row else count)[0].tolist()
    if DECISIONS_NAME in row:
        decided = row[DECISIONS_NAME][-len(scores) :]
        order.sort(key=lambda index: -decided[index])
    labels = labels[-len(scores) :]  # a binary model's single logit is that of the positive class
    return [f"{scores[index]:f}:{index}:{labels[index]}" for index in order[:count]]


def _as_binary(values: NDArray[Any]) -> bytes:
    if values.dtype == object:
        return b"".join(with_length(text.encode()) for text in values)
    return values.astype("<f4", copy=False).tobytes()
