"""Reads the arrays `images` and `labels` of an `.npz` or HDF5 file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.common.host.memory import memory_bytes
from deploykit.errors import UsageError, first_line

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
ARRAY_SUFFIXES = (".npz", *_HDF5_SUFFIXES)


def open_arrays(path: Path, with_labels: bool) -> tuple[Any, Any]:
    """Returns the images, and the array of labels or None. An HDF5 file's arrays are not read yet."""
    arrays = _open(path)
    if "images" not in arrays:
        raise UsageError(f"{path} has no array named 'images'; it has {', '.join(arrays) or 'none'}.")
    images = arrays["images"]
    labels = arrays.get("labels") if with_labels and images.size else None
    has_channels = images.ndim in (4, 5) and images.shape[-1] in (1, 3, 4)
    if images.dtype != np.uint8 or not (images.ndim == 3 or has_channels):
        raise UsageError(f"The images of {path} are {images.dtype} of shape {images.shape}; save uint8 NHWC, or NTHWC.")
    if labels is not None and np.shape(labels)[:1] != images.shape[:1]:
        raise UsageError(f"{path} has {len(images)} images but labels of shape {np.shape(labels)}; give one each.")
    return images, labels


def _open(path: Path) -> Any:
    try:
        if path.suffix.lower() in _HDF5_SUFFIXES:
            import h5py

            return h5py.File(path)  # stays open: images are read as they are needed
        return _read_npz(path)
    except MemoryError:
        raise UsageError(f"{path} does not fit in memory; save it as HDF5, which is read row by row.") from None
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {first_line(error)}.") from error


def _read_npz(path: Path) -> dict[str, Any]:
    """Reads `images` and `labels`. Any other array is listed as None, so that a message can name it."""
    with np.load(path) as archive:
        unpacked_bytes = sum(entry.file_size for entry in archive.zip.infolist())
        available_bytes = memory_bytes()
        if available_bytes and unpacked_bytes > available_bytes:
            raise MemoryError
        return {name: archive[name] if name in ("images", "labels") else None for name in archive}
