"""Keeps images in a temporary file, so that data that was drawn once takes no memory and reads the same each time."""

import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deploykit.common.core import tensors
from deploykit.common.core.inputs import InputSpec, Pixels
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.errors import writing


class _Spooled(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    is_cropped: bool


class Spool:
    """Add every input, and then read them through a `SpoolStore`, from any thread."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.entries: list[Path | _Spooled] = []

    def add(self, source: Path | Pixels, is_cropped: bool = False) -> None:
        """Appends an input. `is_cropped` says that the pixels are already what the network is to see."""
        if isinstance(source, Path):
            self.entries.append(source)
            return
        self.entries.append(_Spooled(self.file.tell(), source.shape, is_cropped))
        with writing(tempfile.gettempdir(), "try again, or set TMPDIR to a larger disk"):
            self.file.write(source.tobytes())
            self.file.flush()


@dataclass(frozen=True)
class SpoolStore:
    """A spool as the store of a `Dataset`, for the front ends of one model."""

    spool: Spool
    spec: InputSpec
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.spool.entries)

    def __getitem__(self, row: int) -> Path | Pixels:
        entry = self.spool.entries[row]
        if isinstance(entry, Path):
            return entry
        pixels = np.array(np.memmap(self.spool.file, np.uint8, "r", entry.offset, entry.shape))
        return tensors.uncropped(pixels, self.spec, self.preprocessing) if entry.is_cropped else pixels
