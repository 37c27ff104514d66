"""The messages of the Open Inference Protocol (KServe v2), with Triton's binary and classification extensions."""

import json
from collections.abc import Mapping, Sequence
from math import prod
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from deploykit.serving.settings import RefusedError
from deploykit.tasks.classification import best_classes

HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {"uint8": "UINT8", "float32": "FP32"}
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
    """The request, and the binary data after it."""
    if header_length is not None and not (
        header_length.isdecimal() and len(header_length) < 12 and int(header_length) <= len(body)
    ):
        raise RefusedError(400, f"{HEADER_LENGTH} is not a number of bytes within the body.")
    if (length := int(header_length or len(body))) > _LARGEST_JSON_BYTES:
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


def parse_raw(body: bytes, taken: Mapping[str, Any]) -> tuple[InferenceRequest, bytes]:
    """Triton's raw binary request has no JSON. Its body is one row of the input `taken`, and its answer is binary."""
    tensor = Input(name=taken["name"], datatype=taken["datatype"], shape=[1, *taken["shape"][1:]])
    request = InferenceRequest(inputs=(tensor,), parameters=_RequestParameters(binary_data_output=True))
    return request, len(body).to_bytes(4, "little") + body if tensor.datatype == "BYTES" else body


def numbers(tensor: Input, binary: bytes, dtype: str) -> NDArray[Any]:
    if tensor.datatype != DATATYPES[dtype]:
        raise RefusedError(400, f"{tensor.name} must be {DATATYPES[dtype]}, not {tensor.datatype}.")
    try:
        if tensor.data is None:
            values = np.frombuffer(binary, np.dtype(dtype).newbyteorder("<")).astype(dtype, copy=False)
        else:
            # As objects first: for one long string among the numbers, NumPy would make every element that long.
            elements = np.array(tensor.data, object).ravel()
            if not set(map(type, elements)) <= {int, float}:
                raise ValueError
            given = elements.astype(np.float64)
            with np.errstate(all="ignore"):
                values = given.astype(dtype)
            if dtype == "uint8" and not np.array_equal(values, given):
                raise ValueError
        values = values.reshape(tensor.shape)
    except (ValueError, OverflowError):
        raise RefusedError(
            400, f"The data of {tensor.name} is not {tensor.datatype} of shape {tensor.shape}."
        ) from None
    if not np.isfinite(values).all():
        raise RefusedError(400, f"{tensor.name} holds a value that is not finite.")
    return values


def files(tensor: Input, binary: bytes) -> list[bytes]:
    """One for each row: of a BYTES tensor, or of a UINT8 one, as Triton's DALI backend takes them."""
    if tensor.datatype != "BYTES":
        if len(tensor.shape) != 2:
            raise RefusedError(400, f"{tensor.name} must be BYTES, or UINT8 of shape (files, bytes).")
        return [row.tobytes() for row in numbers(tensor, binary, "uint8")]
    if tensor.data is not None:
        raise RefusedError(400, "JSON strings cannot hold a file; send BYTES as binary data.")
    found, at = list[bytes](), 0
    while at < len(binary) and len(found) < tensor.shape[0]:
        start = at + 4
        at = start + int.from_bytes(binary[at:start], "little")
        found.append(binary[start:at])
    if at != len(binary) or len(found) != prod(tensor.shape):
        raise RefusedError(400, f"The data of {tensor.name} is not one file for each row of shape {tensor.shape}.")
    return found


def respond(
    request: InferenceRequest, model: str, available: Mapping[str, NDArray[Any]], labels: Sequence[str]
) -> tuple[bytes, dict[str, str]]:
    """The body and its headers."""
    described, blobs = [], []
    for output in request.outputs or [Output(name=name) for name in available]:
        values, count = available[output.name].astype("<f4"), output.parameters.classification
        entry: dict[str, Any] = {"name": output.name, "datatype": "FP32", "shape": list(values.shape)}
        data, blob = values.ravel().tolist(), values.tobytes()
        if count:
            best = np.array([best_classes(row, count) for row in values])
            data = [
                f"{row[index]:f}:{index}:{labels[index]}"
                for row, own in zip(values, best, strict=True)
                for index in own
            ]
            blob = b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, data))
            entry |= {"datatype": "BYTES", "shape": list(best.shape)}
        wish = output.parameters.binary_data
        if request.parameters.binary_data_output if wish is None else wish:
            entry["parameters"] = {"binary_data_size": len(blob)}
            blobs.append(blob)
        else:
            entry["data"] = data
        described.append(entry)
    identity = {} if request.id is None else {"id": request.id}
    header = json.dumps({"model_name": model, "model_version": "1", **identity, "outputs": described}).encode()
    if not blobs:
        return header, {"Content-Type": "application/json"}
    return b"".join([header, *blobs]), {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
