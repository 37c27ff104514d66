"""Takes a Dataset, a DataLoader, a list or an array apart into single inputs and their labels."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deploykit.common.core import tensors
from deploykit.errors import UsageError, join_first

_IMAGE_KEYS = ("pixel_values", "image", "images", "img")
_LABEL_KEYS = ("label", "labels", "target")


class Item(NamedTuple):
    input: Path | NDArray[Any] | Image.Image
    """An array is uint8 with the channels last, or a normalised float32 image with the channels first."""
    label: Any
    """A plain Python value, a map as an array, or None."""


def is_loader(data: object) -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data is not None and isinstance(data, torch_data.DataLoader)


def can_be_indexed(data: object) -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data is not None and isinstance(data, torch_data.IterableDataset):
        return False
    return hasattr(data, "__getitem__") and hasattr(data, "__len__")


def is_images_and_labels(data: Any) -> bool:
    """Tells whether it is the pair `(images, labels)`, and not two inputs."""
    if not isinstance(data, tuple) or len(data) != 2:
        return False
    images, labels = data
    holds_images = isinstance(images, list) or (_is_array(images) and images.ndim >= 3)
    if _is_array(labels) and labels.ndim > 2:  # maps, unless both are images or clips
        return holds_images and "float" in str(labels.dtype) and getattr(images, "shape", None) != labels.shape
    return holds_images and (isinstance(labels, list) or (_is_array(labels) and labels.ndim > 0))


def items_of(elements: Iterable[Any], keyword: str, clips: bool, batched: bool) -> Iterator[Item]:
    """Yields each input with its label. Arrays are copied, so that the user's code may refill them; PIL images are not.

    Args:
        elements: Inputs or batches of them: bare, paired with their labels, or in a mapping.
        keyword: The argument that they were given as, for messages.
        clips: Whether an array with four axes is one video, and not a batch.
        batched: Whether each element is known to be a batch.
    """
    for element in elements:
        is_batch_of_paths = batched and isinstance(element, list | tuple) and all(map(_is_path, element))
        inputs, labels = (element, None) if is_batch_of_paths else _input_and_label(element, keyword)
        has_batch_axis = _is_array(inputs) and inputs.ndim == (5 if clips else 4)
        if not (batched or has_batch_axis):
            inputs, labels = [inputs], [labels]
        elif labels is None:
            labels = [None] * len(inputs)
        if not hasattr(labels, "__len__") or len(labels) != len(inputs):
            raise UsageError(f"{keyword} has a batch of {len(inputs)} images without one label for each.")
        for each, label in zip(inputs, labels, strict=True):
            yield Item(_copied(each, keyword), _plain(label))


def _plain(label: Any) -> Any:
    """Converts a label to Python's values. A map stays an array, which takes far less memory."""
    if _is_array(label) and label.ndim > 1:
        return tensors.as_array(label)
    return label.tolist() if hasattr(label, "tolist") else label


def _input_and_label(element: Any, keyword: str) -> tuple[Any, Any]:
    if isinstance(element, Mapping):
        image_key = next((key for key in _IMAGE_KEYS if key in element), None)
        if image_key is None:
            raise UsageError(f"An item of {keyword} has the keys {join_first(element)}; name its image 'image'.")
        return element[image_key], next((element[key] for key in _LABEL_KEYS if key in element), None)
    if isinstance(element, list | tuple) and element:
        return element[0], element[1] if len(element) > 1 else None
    return element, None


def _copied(given: Any, keyword: str) -> Path | NDArray[Any] | Image.Image:
    if _is_path(given):
        return Path(given)
    if isinstance(given, Image.Image):
        return given
    if not _is_array(given):
        raise UsageError(f"{keyword} holds a {type(given).__name__}; give paths, PIL images, arrays or tensors.")
    array = tensors.as_array(given)
    if array.dtype == np.float32:
        return array
    array = tensors.channels_last(array)
    has_channels = array.ndim in (3, 4) and array.shape[-1] in (1, 3, 4)
    if array.dtype != np.uint8 or not array.size or not (array.ndim == 2 or has_channels):
        raise UsageError(
            f"{keyword} holds {array.dtype} of shape {array.shape}; give uint8 pixels, or normalised floats."
        )
    return array


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or tensors.is_tensor(value)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)
