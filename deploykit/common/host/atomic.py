"""Writes a file so that a reader, or a crash, sees the old content or the new and never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from deploykit.common.host.scratch import scratch_folder
from deploykit.errors import writing


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place of `path` if the block ends without an error."""
    with writing(path), scratch_folder(path.parent) as scratch:
        partial = scratch / "partial"
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def write_atomically(path: Path, *parts: bytes) -> None:
    with replacing(path) as file:
        file.writelines(parts)
