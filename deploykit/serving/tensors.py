"""The messages of the Open Inference Protocol (KServe v2), with Triton's binary and classification extensions."""

import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from deploykit.serving.settings import RefusedError
from deploykit.tasks.scores import best_classes

HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {"uint8": "UINT8", "float32": "FP32"}
_LENGTH_BYTES = 4  # each element of a BYTES tensor follows its length, in little-endian order
_LARGEST_JSON_BYTES = 2**24  # it is parsed in memory, at many times its size


class _InputParameters(BaseModel):
    binary_data_size: NonNegativeInt | None = None


class Input(BaseModel):
    name: str
    datatype: str
    shape: Annotated[list[Annotated[PositiveInt, Field(lt=2**31)]], Field(min_length=1, max_length=5)]
    parameters: _InputParameters = _InputParameters()
    data: list[Any] | None = None


class _OutputParameters(BaseModel):
    binary_data: bool | None = None
    classification: NonNegativeInt = 0


class Output(BaseModel):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class _RequestParameters(BaseModel):
    binary_data_output: bool = False


class InferenceRequest(BaseModel):
    id: str | None = None
    parameters: _RequestParameters = _RequestParameters()
    inputs: tuple[Input]
    outputs: Annotated[list[Output], Field(max_length=8)] = []


def parse(body: bytes, header_length: str | None) -> tuple[InferenceRequest, bytes]:
    """Splits a body into the request and the binary data that follows it."""
    length = _json_length(body, header_length)
    if length > _LARGEST_JSON_BYTES:
        raise RefusedError(413, f"The JSON is over {_LARGEST_JSON_BYTES:,} bytes; send the tensor as binary data.")
    try:
        request = InferenceRequest.model_validate_json(body[:length])
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "its top"
        raise RefusedError(400, f"The inference request is wrong at {where}: {problem['msg']}.") from error
    (tensor,) = request.inputs
    if (tensor.parameters.binary_data_size or 0) != len(body) - length:
        raise RefusedError(400, f"binary_data_size does not match the {len(body) - length} bytes after the JSON.")
    return request, body[length:]


def _json_length(body: bytes, header_length: str | None) -> int:
    if header_length is None:
        return len(body)
    is_number = header_length.isdecimal() and len(header_length) < 12
    if not is_number or int(header_length) > len(body):
        raise RefusedError(400, f"{HEADER_LENGTH} is not a number of bytes within the body.")
    return int(header_length)


def parse_raw(body: bytes, taken: Mapping[str, Any]) -> tuple[InferenceRequest, bytes]:
    """Triton's raw binary request has no JSON. Its body is one row of the input `taken`, and its answer is binary."""
    tensor = Input(name=taken["name"], datatype=taken["datatype"], shape=[1, *taken["shape"][1:]])
    request = InferenceRequest(inputs=(tensor,), parameters=_RequestParameters(binary_data_output=True))
    if tensor.datatype == "BYTES":
        return request, _with_length(body)
    return request, body


def _with_length(element: bytes) -> bytes:
    return len(element).to_bytes(_LENGTH_BYTES, "little") + element


def numbers(tensor: Input, binary: bytes, dtype: str) -> NDArray[Any]:
    """Returns the tensor as an array of finite numbers, from its JSON data or else from `binary`."""
    if tensor.datatype != DATATYPES[dtype]:
        raise RefusedError(400, f"{tensor.name} must be {DATATYPES[dtype]}, not {tensor.datatype}.")
    try:
        if tensor.data is None:
            values = np.frombuffer(binary, np.dtype(dtype).newbyteorder("<")).astype(dtype, copy=False)
        else:
            values = _numbers_from_json(tensor.data, dtype)
        values = values.reshape(tensor.shape)
    except (ValueError, OverflowError):
        raise RefusedError(
            400, f"The data of {tensor.name} is not {tensor.datatype} of shape {tensor.shape}."
        ) from None
    if not np.isfinite(values).all():
        raise RefusedError(400, f"{tensor.name} holds a value that is not finite.")
    return values


def _numbers_from_json(data: list[Any], dtype: str) -> NDArray[Any]:
    # As objects first: for one long string among the numbers, NumPy would make every element that long.
    elements = np.array(data, object).ravel()
    if not set(map(type, elements)) <= {int, float}:
        raise ValueError("an element is not a number")
    given = elements.astype(np.float64)
    with np.errstate(all="ignore"):
        values = given.astype(dtype)
    if dtype == "uint8" and not np.array_equal(values, given):
        raise ValueError("an element is not a whole number from 0 to 255")
    return values


def files(tensor: Input, binary: bytes) -> list[bytes]:
    """Returns the file in each row of a BYTES tensor, or of a UINT8 one as Triton's DALI backend takes it."""
    if tensor.datatype != "BYTES":
        if len(tensor.shape) != 2:
            raise RefusedError(400, f"{tensor.name} must be BYTES, or UINT8 of shape (files, bytes).")
        return [row.tobytes() for row in numbers(tensor, binary, "uint8")]
    if tensor.data is not None:
        raise RefusedError(400, "JSON strings cannot hold a file; send BYTES as binary data.")
    found: list[bytes] = []
    offset = 0
    while offset < len(binary) and len(found) < tensor.shape[0]:
        start = offset + _LENGTH_BYTES
        length = int.from_bytes(binary[offset:start], "little")
        offset = start + length
        found.append(binary[start:offset])
    if offset != len(binary) or len(found) != prod(tensor.shape):
        raise RefusedError(400, f"The data of {tensor.name} is not one file for each row of shape {tensor.shape}.")
    return found


def respond(
    request: InferenceRequest,
    model: str,
    available: Mapping[str, NDArray[Any]],
    labels: Sequence[str],
    parameters: Mapping[str, str],
) -> tuple[bytes, dict[str, str]]:
    """Returns the body and headers of the response. A request that names no outputs gets them all."""
    entries = []
    blobs = []
    for output in request.outputs or [Output(name=name) for name in available]:
        values = available[output.name].astype("<f4")
        datatype = "FP32"
        if output.parameters.classification:
            texts = [_best_as_text(row, output.parameters.classification, labels) for row in values]
            values = np.array(texts, object)
            datatype = "BYTES"
        entry: dict[str, Any] = {"name": output.name, "datatype": datatype, "shape": list(values.shape)}
        if _wants_binary(request, output):
            blob = _as_binary(values)
            entry["parameters"] = {"binary_data_size": len(blob)}
            blobs.append(blob)
        else:
            entry["data"] = values.ravel().tolist()
        entries.append(entry)

    message: dict[str, Any] = {"model_name": model, "model_version": "1"}
    if request.id is not None:
        message["id"] = request.id
    message["parameters"] = dict(parameters)
    message["outputs"] = entries
    header = json.dumps(message).encode()
    if not blobs:
        return header, {"Content-Type": "application/json"}
    return b"".join([header, *blobs]), {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}


def _best_as_text(scores: NDArray[Any], count: int, labels: Sequence[str]) -> list[str]:
    """Writes the best classes as Triton's classification extension does: `score:index:label`."""
    labels = labels[-len(scores) :]  # a binary model's single logit is that of the positive class
    return [f"{scores[index]:f}:{index}:{labels[index]}" for index in best_classes(scores[None], count)[0]]


def _as_binary(values: NDArray[Any]) -> bytes:
    if values.dtype == object:
        return b"".join(_with_length(text.encode()) for text in values.flat)
    return values.tobytes()


def _wants_binary(request: InferenceRequest, output: Output) -> bool:
    if output.parameters.binary_data is None:
        return request.parameters.binary_data_output
    return output.parameters.binary_data
