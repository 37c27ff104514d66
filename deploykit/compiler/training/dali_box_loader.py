"""SSD's training pipeline on DALI: a crop and a flip that move the boxes with the pixels."""

from typing import Any

import numpy as np
import torch

from deploykit.common.config import augmentation as steps
from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.geometry import ImageSize
from deploykit.compiler.training.augment import COLOURING_STEPS
from deploykit.compiler.training.dali_loader import DaliLoader, as_bitmap, as_request
from deploykit.compiler.training.samplers import Indices
from deploykit.compiler.training.targets import NO_OBJECTS, box_tensor
from deploykit.errors import UsageError, explaining
from deploykit.runtime.media.dali_pipeline import FILTERS

_LEAST_IOUS = [0.0, 0.1, 0.3, 0.5, 0.7, 0.9]  # one is drawn for each image, as in SSD (Liu et al. 2016)
_CROP_ATTEMPTS = 40


class DaliBoxLoader(DaliLoader):
    """Boxes pass through the pipeline as fractions of the image, which a stretching resize leaves as they are."""

    def check(self) -> None:
        super().check()
        frontend = self.reader.frontend
        preprocessing = frontend.preprocessing
        lacking = [step.name for step in self.steps if step.name not in ("iou_crop", "flip", *COLOURING_STEPS)]
        if preprocessing.keep_ratio or preprocessing.resize != (frontend.spec.height, frontend.spec.width):
            lacking.append("any resize but a stretch")
        if preprocessing.interpolation not in FILTERS:
            lacking.append(f"the {preprocessing.interpolation} filter")
        if lacking:
            raise UsageError(f"With boxes, the DALI loader lacks {' and '.join(lacking)}; use train.loader: torch.")

    def _run(self, pipeline: Any, indices: Indices, seed: int, failure: str) -> tuple[Any, torch.Tensor]:
        inputs = self._inputs(indices, seed)
        with explaining(failure):
            images, boxes, classes = pipeline.run(**inputs)
        rows = [np.column_stack([boxes.at(at).reshape(-1, 4), classes.at(at)]) for at in range(len(boxes))]
        return images, box_tensor([torch.tensor(own, dtype=torch.float32) for own in rows])

    def _inputs(self, indices: Indices, seed: int) -> dict[str, list[Any]]:
        """DALI decodes the photos, unless one of the batch is not for it."""
        sources, labels = zip(*map(self.entry, indices.tolist()), strict=True)
        requests = [as_request(source, self.reader.frontend.limits) for source in sources]
        files: list[tuple[bytes, ImageSize, TrueBoxes | None]] = [
            (each.data, (each.height, each.width), label) for each, label in zip(requests, labels, strict=True) if each
        ]
        if len(files) < len(sources):
            decoded = self.read(indices, seed, whole=True)
            files = [(as_bitmap(image), (image.shape[0], image.shape[1]), label) for image, label in decoded]
        inputs: dict[str, list[Any]] = {"encoded": [], "boxes": [], "classes": []}
        for data, (height, width), label in files:
            label = label or NO_OBJECTS
            fractions = label.corners[~label.is_crowd] / (width, height, width, height)
            inputs["encoded"].append(np.frombuffer(data, np.uint8))
            inputs["boxes"].append(fractions.clip(0, 1).astype(np.float32))
            inputs["classes"].append(label.classes[~label.is_crowd].astype(np.int32))
        return inputs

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
        for each in self.steps:
            if each.name in COLOURING_STEPS:
                images = self._apply(each.arguments, images)
        return self._normalised(images), boxes, classes
