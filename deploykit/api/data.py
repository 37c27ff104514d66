"""Takes the `data` and `val` arguments of the public functions."""

import os
from pathlib import Path

from PIL import Image

from deploykit.bundle.manifest import Manifest
from deploykit.core.inputs import Pixels
from deploykit.core.preprocessing import Preprocessing
from deploykit.datasets.dataset import Dataset
from deploykit.datasets.python_data import Data, PythonData, open_source
from deploykit.media.image import from_pil
from deploykit.media.source import blaming


def python_data(data: Data | None, keyword: str, most: int | None = None) -> PythonData | None:
    """Returns None for a path, and for no data."""
    if data is None or isinstance(data, str | os.PathLike):
        return None
    return PythonData(data, keyword, _decoded, most)


def open_for_bundle(data: Data, manifest: Manifest, labelled: bool = True, most: int | None = None) -> Dataset:
    """Opens data with the kind of labels that a bundle's task takes."""
    source = Path(data) if isinstance(data, str | os.PathLike) else PythonData(data, "data", _decoded, most)
    classes = manifest.classes if labelled else None
    return open_source(source, manifest.input, manifest.preprocessing, classes, manifest.make_task().label_kind)


def _decoded(image: Image.Image, preprocessing: Preprocessing) -> Pixels:
    with blaming(image):
        return from_pil(image, preprocessing.alpha)
