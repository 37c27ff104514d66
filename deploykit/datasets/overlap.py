"""Finds the inputs that two datasets share, by content."""

import hashlib
from contextlib import suppress
from pathlib import Path

from deploykit.core.filetypes import numbered_frames
from deploykit.core.inputs import Pixels
from deploykit.datasets.dataset import Dataset


def shared_inputs(first: Dataset, second: Dataset) -> tuple[set[int], set[int]]:
    """Their positions in each. Only files whose sizes match are read."""
    sizes = [[_size(source) for source in data] for data in (first, second)]
    common = set(sizes[0]) & set(sizes[1]) - {0}
    ours, theirs = (
        {position: _digest(data[position]) for position, size in enumerate(own) if size in common}
        for data, own in zip((first, second), sizes, strict=True)
    )
    both = set(ours.values()) & set(theirs.values()) - {b""}
    first_positions, second_positions = ({at for at, digest in own.items() if digest in both} for own in (ours, theirs))
    return first_positions, second_positions


def _size(source: Path | Pixels) -> int:
    with suppress(OSError):  # a file that cannot be read is reported where it is used
        return sum(file.stat().st_size for file in _files(source)) if isinstance(source, Path) else source.nbytes
    return 0


def _digest(source: Path | Pixels) -> bytes:
    if not isinstance(source, Path):
        return hashlib.sha256(source.tobytes()).digest()
    with suppress(OSError):
        return b"".join(map(_file_digest, _files(source)))
    return b""


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _files(source: Path) -> list[Path]:
    return numbered_frames(source) if source.is_dir() else [source]
