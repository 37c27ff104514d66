"""Writes a file so that a reader, or a crash, sees the old content or the new and never a part."""

import os
import threading
from pathlib import Path

from deploykit.errors import writing


def write_atomically(path: Path, *parts: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")
    try:
        with writing(path), partial.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
