"""The requests of the Open Inference Protocol (KServe v2), with Triton's binary and classification extensions."""

import json
import re
from collections.abc import Mapping
from math import prod
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, PrivateAttr, ValidationError, model_validator

from deploykit.errors import did_you_mean, quoted
from deploykit.runtime.serving.settings import RefusedError

HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {"uint8": "UINT8", "float32": "FP32"}
_LENGTH_BYTES = 4  # each element of a BYTES tensor follows its length, in little-endian order
_LARGEST_JSON_BYTES = 2**24
# No other thread runs while JSON is parsed, and it takes many times its size. So a tensor's numbers are cut out of the
# request, and parsed a piece at a time.
_PARSED_AT_ONCE_BYTES = 2**18
_NUMBERS = re.compile(rb'"data"\s*:\s*(\[[][0-9 \t\r\n,.eE+-]*\])')
_BRACKETS_AS_SPACES = bytes.maketrans(b"[]", b"  ")


class _Message(BaseModel):
    """A part of a request. A null is as good as absent, and a key that would have no effect is refused."""

    hints: ClassVar[tuple[str, ...]] = ()
    """The keys that clients send for other servers, and that change no answer."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {key: value for key, value in given.items() if value is not None and key not in cls.hints}
        for key in given:
            if key not in cls.model_fields:
                cause = f"there is no {quoted(key)}{did_you_mean(key, cls.model_fields)}"
                raise ValueError(f"{cause}; it takes {', '.join(cls.model_fields)}")
        return given


class _InputParameters(_Message):
    hints = ("content_type",)
    binary_data_size: NonNegativeInt | None = None


class Input(_Message):
    name: str
    datatype: str
    shape: Annotated[list[Annotated[PositiveInt, Field(lt=2**31)]], Field(min_length=1, max_length=5)]
    parameters: _InputParameters = _InputParameters()
    data: list[Any] | None = None
    """Empty if it held only numbers, which are then in `_numbers`, as JSON."""
    _numbers: bytes = PrivateAttr(b"")


class _OutputParameters(_Message):
    hints = ("content_type",)
    binary_data: bool | None = None
    classification: NonNegativeInt = 0


class Output(_Message):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class _RequestParameters(_Message):
    hints = ("content_type", "headers", "priority", "timeout", "sequence_id", "sequence_start", "sequence_end")
    binary_data_output: bool = False
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None


class InferenceRequest(_Message):
    hints = ("model_name", "model_version")
    id: str | None = None
    parameters: _RequestParameters = _RequestParameters()
    inputs: tuple[Input]
    outputs: Annotated[list[Output], Field(max_length=8)] = []

    def wants_binary(self, output: Output) -> bool:
        if output.parameters.binary_data is None:
            return self.parameters.binary_data_output
        return output.parameters.binary_data


def parse(body: bytes, header_length: str | None) -> tuple[InferenceRequest, bytes]:
    """Splits a body into the request and the binary data that follows it."""
    length = _json_length(body, header_length)
    text, data = _without_numbers(body[:length])
    if len(text) > _PARSED_AT_ONCE_BYTES:
        raise RefusedError(
            413, f"The JSON has over {_PARSED_AT_ONCE_BYTES:,} bytes beside its numbers; send a file as binary data."
        )
    try:
        request = InferenceRequest.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "its top"
        cause = problem["msg"].removeprefix("Value error, ")
        raise RefusedError(400, f"The inference request is wrong at {where}: {cause}.") from error
    (tensor,) = request.inputs
    if tensor.data == []:
        tensor._numbers = data
    if (tensor.parameters.binary_data_size or 0) != len(body) - length:
        raise RefusedError(400, f"binary_data_size does not match the {len(body) - length} bytes after the JSON.")
    return request, body[length:]


def _without_numbers(text: bytes) -> tuple[bytes, bytes]:
    """Returns the JSON with an empty list for its `data`, and that data, if it holds nothing but numbers."""
    found = _NUMBERS.search(text)
    if found is None or found[1].count(b"[") != found[1].count(b"]"):
        return text, b""
    return b"%b[]%b" % (text[: found.start(1)], text[found.end(1) :]), found[1]


def _json_length(body: bytes, header_length: str | None) -> int:
    length = len(body)
    if header_length is not None:
        is_number = header_length.isdecimal() and len(header_length) < 12
        if not is_number or int(header_length) > len(body):
            raise RefusedError(400, f"{HEADER_LENGTH} is not a number of bytes within the body.")
        length = int(header_length)
    if length > _LARGEST_JSON_BYTES:
        raise RefusedError(413, f"The JSON is over {_LARGEST_JSON_BYTES:,} bytes; send the tensor as binary data.")
    return length


def parse_raw(body: bytes, taken: Mapping[str, Any]) -> tuple[InferenceRequest, bytes]:
    """Reads Triton's raw request, which has no JSON: its body is one row of `taken`, and its answer is binary."""
    tensor = Input(name=taken["name"], datatype=taken["datatype"], shape=[1, *taken["shape"][1:]])
    request = InferenceRequest(inputs=(tensor,), parameters=_RequestParameters(binary_data_output=True))
    if tensor.datatype == "BYTES":
        return request, with_length(body)
    return request, body


def with_length(element: bytes) -> bytes:
    return len(element).to_bytes(_LENGTH_BYTES, "little") + element


def numbers(tensor: Input, binary: bytes, dtype: str) -> NDArray[Any]:
    """Returns the tensor as an array of finite numbers, from its JSON data or else from `binary`."""
    if tensor.datatype != DATATYPES[dtype]:
        raise RefusedError(400, f"{tensor.name} must be {DATATYPES[dtype]}, not {tensor.datatype}.")
    try:
        if tensor.data is None:
            values = np.frombuffer(binary, np.dtype(dtype).newbyteorder("<")).astype(dtype, copy=False)
        else:
            values = _numbers_from_json(tensor._numbers, prod(tensor.shape), dtype)
        values = values.reshape(tensor.shape)
    except (ValueError, OverflowError):
        raise RefusedError(
            400, f"The data of {tensor.name} is not {tensor.datatype} of shape {tensor.shape}."
        ) from None
    if not np.isfinite(values).all():
        raise RefusedError(400, f"{tensor.name} holds a value that is not finite.")
    return values


def _numbers_from_json(text: bytes, count: int, dtype: str) -> NDArray[Any]:
    if text.count(b",") != count - 1:
        raise ValueError("there are too many numbers, or too few")
    text = text.translate(_BRACKETS_AS_SPACES) + b","
    pieces, start = [], 0
    while start < len(text):
        end = text.index(b",", min(start + _PARSED_AT_ONCE_BYTES, len(text) - 1))
        given = np.array(json.loads(b"[%b]" % text[start:end]), np.float64)
        with np.errstate(all="ignore"):
            pieces.append(given.astype(dtype))
        if dtype == "uint8" and not np.array_equal(pieces[-1], given):
            raise ValueError("an element is not a whole number from 0 to 255")
        start = end + 1
    return np.concatenate(pieces)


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
