"""What `predict` reads from stdin: one photo or video, or a list of paths."""

import io
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

from deploykit.errors import UsageError

STDIN = "-"
STDIN_NAME = "<stdin>"
_LARGEST_BYTES = 500 * 10**6
_LONGEST_LINE = 10_000


def piped() -> BinaryIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("`-` reads from stdin, and nothing is piped in; try `cat photo.jpg | deploykit predict -`.")
    # A reader of its own, since Python aborts at exit if another thread is waiting on that of `sys.stdin`.
    file = io.FileIO(sys.stdin.fileno(), closefd=False)
    file.name = STDIN_NAME
    return io.BufferedReader(file)


def whole_input() -> bytes:
    from deploykit.runtime.media.source import NamedBytes

    data = piped().read(_LARGEST_BYTES + 1)
    if len(data) > _LARGEST_BYTES:
        raise UsageError(
            f"stdin holds over {_LARGEST_BYTES // 10**6} MB, which is not kept in memory; name the file, or pipe it "
            "with --every N or --window SECONDS to read it as a stream."
        )
    return NamedBytes.of(data, STDIN_NAME)


def listed_paths() -> Iterator[str]:
    """Yields each line as it arrives. The whole line is the path, in the bytes that the system names files by."""
    stream = piped()
    while line := stream.readline(_LONGEST_LINE):
        if b"\0" in line or len(line) == _LONGEST_LINE:
            raise UsageError(
                "--from-list - takes one path a line, and stdin holds other data; for a file, give its name."
            )
        if path := os.fsdecode(line).removeprefix("\ufeff").rstrip("\r\n"):
            yield path
