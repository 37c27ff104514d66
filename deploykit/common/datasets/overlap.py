"""Finds the inputs that a dataset shares with another, by content, or with a training run, by its record."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.filetypes import numbered_frames
from deploykit.common.core.inputs import Pixels
from deploykit.common.datasets.dataset import Dataset

_MOST_READ = 20_000  # for a record; of a larger training set, an export itself reads only a part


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


def record_of(datasets: Iterable[Dataset], earlier: str = "") -> str:
    """Returns the inputs' fingerprints, four bytes that tell nothing of each, with an `earlier` record's, as text."""
    return _encoded([_fingerprint(source) for data in datasets for source in data], earlier)


def record_by_content(datasets: Sequence[Dataset], earlier: str = "") -> str:
    """Returns a record in which `unrecorded` also finds a file that has been renamed."""
    if sum(map(len, datasets)) > _MOST_READ:
        return record_of(datasets, earlier)
    return _encoded([zlib.crc32(_digest(source)) for data in datasets for source in data], earlier)


def unrecorded(data: Dataset, record: str) -> dict[int, bytes]:
    """Returns the hash of each input that neither kind of record holds, by its position."""
    digests = [_digest(source) for source in data]
    is_held = is_recorded(data, record) | np.isin([zlib.crc32(each) for each in digests], _decoded(record))
    return {position: digests[position] for position in np.flatnonzero(~is_held).tolist()}


def is_recorded(data: Dataset, record: str) -> NDArray[np.bool_]:
    """Says for each input whether the record holds it. A file is also found after it has been copied or moved."""
    if not record:
        return np.zeros(len(data), np.bool_)
    return np.isin([_fingerprint(source) for source in data], _decoded(record))


def _encoded(fingerprints: Sequence[int], earlier: str) -> str:
    joined = np.union1d(np.array(fingerprints, "<u4"), _decoded(earlier))
    return base64.b64encode(joined.astype("<u4").tobytes()).decode()


def _decoded(record: str) -> NDArray[np.uint32]:
    return np.frombuffer(base64.b64decode(record), "<u4")


def _fingerprint(source: Path | Pixels) -> int:
    """Hashes pixels, or a file's name and size, so that no file has to be read."""
    if not isinstance(source, Path):
        return zlib.crc32(source.tobytes())
    size = 0
    with suppress(OSError):  # a file that cannot be read is reported where it is used
        size = source.stat().st_size
    return zlib.crc32(f"{source.name} {size}".encode(errors="surrogateescape"))
