"""Takes the `data` and `val` arguments of the public functions."""

import os

from PIL import Image

from deploykit.common.bundle.manifest import Manifest
from deploykit.common.core.inputs import Pixels
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.datasets.python_data import Data, PythonData, name_of_data, open_source
from deploykit.runtime.media.image import from_pil
from deploykit.runtime.media.source import blaming


def python_data(data: Data, keyword: str, limit: int | None = None) -> PythonData | None:
    """Wraps data that is a Python object. Returns None for a path."""
    if isinstance(data, str | os.PathLike):
        return None
    return PythonData(data, keyword, _decoded, limit)


def open_for_bundle(data: Data, manifest: Manifest, labelled: bool = True, limit: int | None = None) -> Dataset:
    """Opens data with the kind of labels that a bundle's task takes."""
    source = python_data(data, "data", limit) or name_of_data(data)
    classes = manifest.classes if labelled else None
    return open_source(source, manifest.input, manifest.preprocessing, classes, manifest.make_task().label_kind)


def _decoded(image: Image.Image, preprocessing: Preprocessing) -> Pixels:
    with blaming(image):
        return from_pil(image, preprocessing.alpha)
