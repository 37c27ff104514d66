"""SSD's training pipeline on DALI: a crop and a flip that move the boxes with the pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deploykit.common.config import augmentation as steps
from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.datasets.kinds.boxes import stack_objects
from deploykit.compiler.training.augment import COLOURING_STEPS
from deploykit.compiler.training.dali_loader import DaliLoader, EncodedImage
from deploykit.runtime.media.dali_pipeline import FILTERS

_LEAST_IOUS = [0.0, 0.1, 0.3, 0.5, 0.7, 0.9]  # one is drawn for each image, as in SSD (Liu et al. 2016)
_CROP_ATTEMPTS = 40
_NO_OBJECTS = TrueBoxes.of(np.empty((0, 4)), np.empty(0, np.int64))


class DaliBoxLoader(DaliLoader):
    """Passes boxes through the pipeline as fractions of the image, which a stretching resize leaves as they are."""

    def _lacking(self) -> list[str]:
        spec, preprocessing = self.reader.frontend.spec, self.reader.frontend.preprocessing
        lacking = [step.name for step in self.steps if step.name not in ("iou_crop", "flip", *COLOURING_STEPS)]
        if preprocessing.keep_ratio or preprocessing.resize != (spec.height, spec.width):
            lacking.append("any resize but a stretch")
        return super()._lacking() or lacking

    def _run(self, run: Callable[..., Any], encoded: list[EncodedImage]) -> tuple[Any, torch.Tensor]:
        corners, indices = [], []
        for _, (height, width), label in encoded:
            label = label or _NO_OBJECTS
            fractions = label.corners[~label.is_crowd] / (width, height, width, height)
            corners.append(fractions.clip(0, 1).astype(np.float32))
            indices.append(label.classes[~label.is_crowd].astype(np.int32))
        images, boxes, classes = run(boxes=corners, classes=indices)
        objects = [np.column_stack([boxes.at(at).reshape(-1, 4), classes.at(at)]) for at in range(len(boxes))]
        return images, torch.from_numpy(stack_objects(objects))

    def _outputs(self, images: Any) -> Any:
        from nvidia.dali import fn, types

        boxes = fn.external_source(name="boxes", dtype=types.FLOAT, ndim=2)
        classes = fn.external_source(name="classes", dtype=types.INT32, ndim=1)
        for step in (each.arguments for each in self.steps):
            if isinstance(step, steps.IouCrop):
                start, shape, boxes, classes = fn.random_bbox_crop(
                    boxes,
                    classes,
                    bbox_layout="xyXY",
                    thresholds=_LEAST_IOUS,
                    scaling=[step.least_side, 1.0],
                    aspect_ratio=[0.5, 2.0],
                    num_attempts=_CROP_ATTEMPTS,
                    allow_no_crop=True,
                )
                images = fn.slice(images, start, shape, axis_names="WH", out_of_bounds_policy="trim_to_shape")
            elif isinstance(step, steps.Flip):
                axes = self._flip_axes(step)
                images, boxes = fn.flip(images, **axes), fn.bb_flip(boxes, ltrb=True, **axes)

        frontend = self.reader.frontend
        images = fn.resize(
            images,
            size=(frontend.spec.height, frontend.spec.width),
            interp_type=getattr(types, FILTERS[frontend.preprocessing.interpolation]),
            antialias=frontend.preprocessing.antialias,
        )
        return self._finished(images, [step for step in self.steps if step.name in COLOURING_STEPS]), boxes, classes
