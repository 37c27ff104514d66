"""Finds the inputs that two datasets share, by content."""

import hashlib
from pathlib import Path

from deploykit.common.core.filetypes import numbered_frames
from deploykit.common.core.inputs import Pixels
from deploykit.common.datasets.dataset import Dataset


def shared_inputs(first: Dataset, second: Dataset) -> tuple[set[int], set[int]]:
    """Returns the positions of the shared inputs in `first` and in `second`. Only files whose sizes match are read."""
    sizes = [[_size(source) for source in data] for data in (first, second)]
    shared_sizes = set(sizes[0]) & set(sizes[1]) - {0}  # 0 is empty or unreadable
    first_digests, second_digests = (
        {position: _digest(data[position]) for position, size in enumerate(own) if size in shared_sizes}
        for data, own in zip((first, second), sizes, strict=True)
    )
    shared = set(first_digests.values()) & set(second_digests.values())
    shared.discard(b"")  # unreadable
    return (
        {position for position, digest in first_digests.items() if digest in shared},
        {position for position, digest in second_digests.items() if digest in shared},
    )


def _size(source: Path | Pixels) -> int:
    if not isinstance(source, Path):
        return source.nbytes
    try:
        return sum(file.stat().st_size for file in _files(source))
    except OSError:  # a file that cannot be read is reported where it is used
        return 0


def _digest(source: Path | Pixels) -> bytes:
    if not isinstance(source, Path):
        return hashlib.sha256(source.tobytes()).digest()
    try:
        return b"".join(_file_digest(file) for file in _files(source))
    except OSError:
        return b""


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _files(source: Path) -> list[Path]:
    return numbered_frames(source) if source.is_dir() else [source]
