"""Reads the arrays `images` and `labels` of an `.npz` or HDF5 file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from deploykit.core.classes import Classes
from deploykit.datasets.labels import ClassIndex
from deploykit.errors import UsageError, first_line
from deploykit.host.memory import memory_bytes

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
ARRAY_SUFFIXES = (".npz", *_HDF5_SUFFIXES)


def open_arrays(path: Path, classes: Classes | None) -> tuple[Any, list[int] | None]:
    """Returns the images, and the class index of each if the file has labels and `classes` is given."""
    arrays = _open(path)
    if "images" not in arrays:
        raise UsageError(f"{path} has no array named 'images'; it has {', '.join(arrays) or 'none'}.")
    images = arrays["images"]
    if images.dtype != np.uint8 or not _is_image_shape(images.shape):
        raise UsageError(f"The images of {path} are {images.dtype} of shape {images.shape}; save uint8 NHWC, or NTHWC.")
    if classes is None or "labels" not in arrays:
        return images, None
    labels = np.asarray(arrays["labels"])
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise UsageError(f"{path} has {len(images)} images but labels of shape {labels.shape}; give one for each.")
    index = ClassIndex(classes)
    texts = labels.ravel().astype(str).tolist()
    return images, [index.of(text, f"{path}, row {row}") for row, text in enumerate(texts)]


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
        arrays = dict.fromkeys(archive)
        for name in arrays:
            if name in ("images", "labels"):
                arrays[name] = archive[name]
        return arrays


def _is_image_shape(shape: tuple[int, ...]) -> bool:
    """Accepts NHW, and NHWC or NTHWC with 1, 3 or 4 channels."""
    if len(shape) == 3:
        return True
    return len(shape) in (4, 5) and shape[-1] in (1, 3, 4)
