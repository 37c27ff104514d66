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
    """Add every input, call `finish`, and then read them, from any thread."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._bytes: Pixels = np.empty(0, np.uint8)
        self.entries: list[Path | _Spooled] = []

    def add(self, source: Path | Pixels, is_cropped: bool = False) -> None:
        """`is_cropped` says that the pixels are already what the network is to see."""
        if isinstance(source, Path):
            self.entries.append(source)
            return
        self.entries.append(_Spooled(self._file.tell(), source.shape, is_cropped))
        with writing(tempfile.gettempdir(), "try again, or set TMPDIR to a larger disk"):
            self._file.write(source.tobytes())
            self._file.flush()

    def finish(self) -> None:
        if self._file.tell():
            self._bytes = np.memmap(self._file, np.uint8, mode="r")

    def pixels(self, entry: _Spooled) -> Pixels:
        size = int(np.prod(entry.shape))
        return np.array(self._bytes[entry.offset : entry.offset + size]).reshape(entry.shape)


@dataclass(frozen=True)
class SpoolStore:
    """A spool as the store of a `Dataset`, for the front ends of one model."""

    spool: Spool
    spec: InputSpec
    preprocessing: Preprocessing

    def __getitem__(self, row: int) -> Path | Pixels:
        entry = self.spool.entries[row]
        if isinstance(entry, Path):
            return entry
        pixels = self.spool.pixels(entry)
        return tensors.uncropped(pixels, self.spec, self.preprocessing) if entry.is_cropped else pixels
