"""Remembers which inputs a model was trained on, in four bytes each that tell nothing of them."""

import base64
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.inputs import Pixels
from deploykit.common.datasets.dataset import Dataset


def record_of(datasets: Iterable[Dataset], earlier: str = "") -> str:
    """Returns the fingerprints of the inputs, together with those of an `earlier` record, as text."""
    fingerprints = np.array([_fingerprint(source) for data in datasets for source in data], "<u4")
    return base64.b64encode(np.union1d(fingerprints, _decoded(earlier)).astype("<u4").tobytes()).decode()


def is_recorded(data: Dataset, record: str) -> NDArray[np.bool_]:
    """Says for each input whether the record holds it. A file is also found after it has been copied or moved."""
    if not record:
        return np.zeros(len(data), np.bool_)
    return np.isin([_fingerprint(source) for source in data], _decoded(record))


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
