"""Writes protobuf's text format, which Triton's `config.pbtxt` files use.

tritonclient has their schema, but as a dependency it would hold every install to protobuf below 7.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any


class EnumName(str):
    """A name from one of the schema's enums, which is written without quotes."""


def to_pbtxt(message: Mapping[str, Any]) -> bytes:
    """Writes a dict as a nested message, a list by repeating its field, and a tuple as `[1, 2]`."""
    return "".join(f"{line}\n" for line in _message_lines(message)).encode()


def _message_lines(message: Mapping[str, Any]) -> Iterator[str]:
    for field, given in message.items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, dict):
                yield f"{field} {{"
                yield from (f"  {line}" for line in _message_lines(value))
                yield "}"
            elif isinstance(value, EnumName):
                yield f"{field}: {value}"
            else:
                yield f"{field}: {json.dumps(value)}"
