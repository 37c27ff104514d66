"""Reads the arrays `images` and `labels` of an `.npz` or HDF5 file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.classes import Classes
from deploykit.common.datasets.labels import ClassIndex, multilabel_advice, tag_matrix
from deploykit.common.datasets.tag_cells import TagReader
from deploykit.common.datasets.tag_lists import wrong_mark
from deploykit.common.host.memory import memory_bytes
from deploykit.errors import UsageError, first_line

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
ARRAY_SUFFIXES = (".npz", *_HDF5_SUFFIXES)


def open_arrays(path: Path) -> tuple[Any, Any]:
    """Returns the images, and the array of labels or None. An HDF5 file's arrays are not read yet."""
    arrays = _open(path)
    if "images" not in arrays:
        raise UsageError(f"{path} has no array named 'images'; it has {', '.join(arrays) or 'none'}.")
    images = arrays["images"]
    if images.dtype != np.uint8 or not _is_image_shape(images.shape):
        raise UsageError(f"The images of {path} are {images.dtype} of shape {images.shape}; save uint8 NHWC, or NTHWC.")
    return images, arrays.get("labels")


def array_names(labels: Any, count: int, path: Path) -> list[str]:
    """Returns the one label of each of `count` images, as text."""
    labels = np.asarray(labels)
    if labels.shape not in ((count,), (count, 1)):
        advice = "give one for each"
        if labels.ndim == 2 and len(labels) == count:
            advice += f", or {multilabel_advice()}"
        raise UsageError(f"{path} has {count} images but labels of shape {labels.shape}; {advice}.")
    return [_text(label) for label in labels.ravel()]


def _text(label: object) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return str(label)


def array_classes(labels: Any, count: int, path: Path, classes: Classes) -> list[int]:
    index = ClassIndex(classes)
    return [index.of(text, f"{path}, row {row}") for row, text in enumerate(array_names(labels, count, path))]


def array_tags(labels: Any, count: int, path: Path, classes: Classes) -> NDArray[np.uint8]:
    """Reads a matrix of 0 and 1 with a column for each class, or else one label or text of tags for each image."""
    labels = np.asarray(labels)
    shape = (count, len(classes.labels))
    is_numeric = labels.dtype.kind in "biuf"
    is_one_column = labels.shape in ((count,), (count, 1))
    if is_one_column and (shape[1] > 1 or not is_numeric):
        reader = TagReader(classes)
        texts = array_names(labels, count, path)
        return tag_matrix([reader.of(text, f"{path}, row {row}") for row, text in enumerate(texts)], classes)
    if not is_numeric or not (is_one_column or labels.shape == shape):
        raise UsageError(
            f"The labels of {path} are {labels.dtype} of shape {labels.shape}; save 0 and 1 in shape {shape}, with a "
            "row for each image and a column for each class."
        )
    labels = labels.reshape(shape)
    wrong = np.argwhere((labels != 0) & (labels != 1))
    if len(wrong):
        row, column = wrong[0]
        raise wrong_mark(str(labels[row, column]), f"{path}, row {row}, column {column}")
    matrix: NDArray[np.uint8] = labels.astype(np.uint8)
    return matrix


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
