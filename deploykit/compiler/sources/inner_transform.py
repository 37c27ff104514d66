"""The normalisation and the resize that a torchvision detector does inside its `forward`, after any of the user's."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.transforms import functional


@dataclass(frozen=True)
class InnerTransform:
    """Describes a detector's `transform` in the terms of `Preprocessing`."""

    module: GeneralizedRCNNTransform

    def settings(self) -> dict[str, Any]:
        """Returns fields of `Preprocessing`, and `input_size`. One that keeps the aspect ratio gets a square."""
        size = self._square_size()
        return {
            "input_size": size,
            "resize": size,
            "keep_ratio": False,
            "interpolation": "bilinear",
            "antialias": False,
            "mean": tuple(self.module.image_mean),
            "std": tuple(self.module.image_std),
        }

    def after(self, outer: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the settings of the user's transform, `outer`, followed by this one."""
        mean, std = np.array(outer["mean"]), np.array(outer["std"])
        size = self._resized(outer["input_size"])
        return dict(outer) | {
            "mean": tuple((mean + std * self.module.image_mean).tolist()),
            "std": tuple((std * self.module.image_std).tolist()),
            "inner_size": None if size == tuple(outer["input_size"]) else size,
        }

    def normalised(self, image: Any) -> Tensor:
        """Normalises what the user's transform gave. Whole numbers are levels of 255, which a loader divides."""
        normalised: Tensor = self.module.normalize(functional.convert_image_dtype(torch.as_tensor(image)))
        return normalised

    def of_photo(self, image: Image.Image) -> Tensor:
        """Returns what the detector makes of a photo, if it is held to the size of `settings`."""
        height, width = self._square_size()
        fixed = copy.copy(self.module)
        fixed.fixed_size = (width, height)
        resized: Tensor = fixed([functional.to_tensor(image)])[0].tensors[0, :, :height, :width]
        return resized

    def _square_size(self) -> tuple[int, int]:
        return self._resized((self.module.min_size[-1],) * 2)

    def _resized(self, size: tuple[int, int]) -> tuple[int, int]:
        height, width = self.module.resize(torch.zeros(1, *size))[0].shape[1:]
        return height, width
