"""The training loaders on DALI. They take the same sampler as the torch loader, so they shard and fill alike."""

import io
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.dlpack import from_dlpack

from deploykit.common.config import augmentation as steps
from deploykit.common.core.annotations import TrueBoxes
from deploykit.common.core.geometry import ImageSize
from deploykit.common.core.inputs import Pixels
from deploykit.common.core.limits import Limits
from deploykit.common.datasets.kinds.boxes import stack_objects
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import Device
from deploykit.compiler.training.augment import COLOUR_AXES, COLOUR_SPREADS, COLOURING_STEPS
from deploykit.compiler.training.loaders import Loader, TrainingBatch, label_tensor
from deploykit.compiler.training.samplers import Indices
from deploykit.errors import InputError, UsageError, explaining
from deploykit.runtime.media.dali import DaliFrontEnd
from deploykit.runtime.media.dali_pipeline import FILTERS
from deploykit.runtime.media.dali_requests import DecodeRequest, request_for_photo
from deploykit.runtime.media.image import read_photo
from deploykit.runtime.media.source import blaming

_LACKING = ("efficientnet_crop", "policy")
_COLOUR_STEPS = ("color_jitter", "lighting", "auto_augment", "rand_augment")
_POLICIES = {"imagenet": "image_net", "cifar10": "reduced_cifar10", "svhn": "svhn"}
_LEAST_IOUS = [0.0, 0.1, 0.3, 0.5, 0.7, 0.9]  # one is drawn for each image, as in SSD (Liu et al. 2016)
_CROP_ATTEMPTS = 40
_NO_OBJECTS = TrueBoxes.of(np.empty((0, 4)), np.empty(0, np.int64))


class EncodedImage(NamedTuple):
    data: bytes
    size: ImageSize
    label: Any


class DaliLoader(Loader):
    """Decodes and augments in a DALI pipeline, on the GPU where the training runs on one."""

    def __post_init__(self) -> None:
        """Raises an error if DALI lacks a step that this run needs, or cannot run on this device."""
        super().__post_init__()
        if lacking := self._lacking():
            raise UsageError(f"The DALI loader lacks {' and '.join(lacking)} for this model; use train.loader: torch.")
        with explaining("The DALI loader cannot run"):
            DaliFrontEnd.require(Device.parse(str(self.device)))

    def _lacking(self) -> list[str]:
        unusable = (*_LACKING, *_COLOUR_STEPS) if self.spec.channels == 1 else _LACKING
        lacking = [step.name for step in self.steps if step.name in unusable]
        if self.sees_whole_images and self.preprocessing.interpolation not in FILTERS:
            lacking.append(f"the {self.preprocessing.interpolation} filter")
        if self.preprocessing.tiling:
            lacking.append("tiles")
        return [*lacking, "clips"] if self.spec.frames else lacking

    def epoch(self, number: int, start: int = 0) -> Generator[TrainingBatch, None, None]:
        pipeline = self._pipeline(seed=self.step_seed(number, 0))
        for step, indices in enumerate(self.sampler.batches(number)):
            encoded = self._encoded(indices, self.step_seed(number, step))
            with explaining(f"DALI failed on step {step} of epoch {number}; the torch loader names a bad file"):
                files = [np.frombuffer(image.data, np.uint8) for image in encoded]
                output, labels = self._run(partial(pipeline.run, encoded=files), encoded)
            if step >= start:  # the steps before only bring its random operators to where they were
                images = from_dlpack(output.as_tensor()).permute(0, 3, 1, 2)
                yield TrainingBatch(images.to(self.dtype, copy=True), labels.to(self.device))

    def _run(self, run: Callable[..., Any], encoded: list[EncodedImage]) -> tuple[Any, torch.Tensor]:
        """Returns DALI's images of one batch, and their labels. `run` takes the pipeline's further inputs."""
        return run()[0], label_tensor(self.kind, [image.label for image in encoded])

    def _encoded(self, indices: Indices, seed: int) -> list[EncodedImage]:
        """Leaves whole photos for DALI to decode. Any other batch is decoded here, and passed on uncompressed."""
        if self.sees_whole_images:
            entries = map(self.entry, indices.tolist())
            requests = [(_as_request(source, self.reader.frontend.limits), label) for source, label in entries]
            photos = [EncodedImage(each.data, (each.height, each.width), label) for each, label in requests if each]
            if len(photos) == len(indices):
                return photos
        return [EncodedImage(_as_bitmap(image), image.shape[:2], label) for image, label in self.read(indices, seed)]

    def _pipeline(self, seed: int) -> Any:
        from nvidia.dali import fn, pipeline_def, types

        on_gpu = self.device.type == "cuda"

        def graph() -> Any:
            encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
            colours = types.RGB if self.spec.channels == 3 else types.GRAY
            images = fn.decoders.image(encoded, device="mixed" if on_gpu else "cpu", output_type=colours)
            return self._outputs(images, self.steps)

        return pipeline_def(graph, enable_conditionals=True)(
            batch_size=self.sampler.settings.batch_size,
            num_threads=cores(),
            device_id=self.device.index if on_gpu else None,
            seed=seed,
            prefetch_queue_depth=1,
        )

    def _outputs(self, images: Any, chosen: Sequence[steps.Step]) -> Any:
        """Adds all that follows the decoder to the pipeline's graph: the chosen steps, and then the normalisation."""
        from nvidia.dali import fn, types

        for step in chosen:
            images = self._apply(step.arguments, images)
        if self.preprocessing.channel_order == "bgr" and self.spec.channels == 3:
            images = fn.color_space_conversion(images, image_type=types.RGB, output_type=types.BGR)
        return fn.crop_mirror_normalize(
            images,
            mean=[255 * value for value in self.preprocessing.mean],
            std=[255 * value for value in self.preprocessing.std],
            output_layout="HWC",
            dtype=types.FLOAT16 if self.dtype == torch.float16 else types.FLOAT,
        )

    def _resizing(self) -> dict[str, Any]:
        from nvidia.dali import types

        size, method = (self.spec.height, self.spec.width), getattr(types, FILTERS[self.preprocessing.interpolation])
        return {"size": size, "interp_type": method, "antialias": self.preprocessing.antialias}

    def _flip_axes(self, step: steps.Flip) -> dict[str, Any]:
        from nvidia.dali import fn

        coin = fn.random.coin_flip(probability=step.p)
        return {axis: coin if step.axes in (axis, "both") else 0 for axis in ("horizontal", "vertical")}

    def _apply(self, step: object, images: Any) -> Any:
        """Adds one step of the augmentation to the pipeline's graph."""
        from nvidia.dali import fn, types
        from nvidia.dali.auto_aug import auto_augment, rand_augment

        size = (self.spec.height, self.spec.width)
        fill = self.preprocessing.mean_colour
        grey = round(sum(fill) / len(fill))  # its automatic policies take one value

        def uniform(low: float, high: float, **options: Any) -> Any:
            return fn.random.uniform(range=(low, high), **options) if high > low else low

        if isinstance(step, steps.ResizedCrop):
            return fn.random_resized_crop(
                images, random_area=step.scale, random_aspect_ratio=step.ratio, **self._resizing()
            )
        if isinstance(step, steps.PadCrop):
            start = fn.random.uniform(values=list(range(-step.padding, step.padding + 1)), shape=2, dtype=types.INT32)
            return fn.slice(images, start=start, shape=size, axis_names="HW", out_of_bounds_policy="pad")
        if isinstance(step, steps.Flip):
            return fn.flip(images, **self._flip_axes(step))
        if isinstance(step, steps.ColorJitter):
            names = ("brightness", "contrast", "saturation")
            factors = {name: uniform(1 - getattr(step, name), 1 + getattr(step, name)) for name in names}
            return fn.color_twist(images, **factors, hue=uniform(-360 * step.hue, 360 * step.hue))
        if isinstance(step, steps.Lighting):
            axes = (255 * np.array(COLOUR_AXES) * COLOUR_SPREADS).T.astype(np.float32)
            shift = sum(fn.random.normal(stddev=step.std) * types.Constant(axis) for axis in axes)
            return fn.reshape(fn.cast(images + shift, dtype=types.UINT8), src_dims=[0, 1, 2], layout="HWC")
        if isinstance(step, steps.Cutout):
            centre = {"anchor": uniform(0, 1, shape=2), "normalized_anchor": True, "centered_anchor": True}
            return fn.erase(images, **centre, shape=(step.size,) * 2, axis_names="HW", fill_value=fill)
        if isinstance(step, steps.AutoAugment):
            return auto_augment.auto_augment(images, _POLICIES[step.policy], shape=size, fill_value=grey)
        assert isinstance(step, steps.RandAugment)
        return rand_augment.rand_augment(images, step.operations, step.magnitude, shape=size, fill_value=grey)


class DaliBoxLoader(DaliLoader):
    """SSD's pipeline: a crop and a flip that move the boxes with the pixels.

    Boxes pass through it as fractions of the image, which a stretching resize leaves as they are.
    """

    def _lacking(self) -> list[str]:
        lacking = [step.name for step in self.steps if step.name not in ("iou_crop", "flip", *COLOURING_STEPS)]
        if self.preprocessing.keep_ratio or self.preprocessing.resize != (self.spec.height, self.spec.width):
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

    def _outputs(self, images: Any, chosen: Sequence[steps.Step]) -> Any:
        from nvidia.dali import fn, types

        boxes = fn.external_source(name="boxes", dtype=types.FLOAT, ndim=2)
        classes = fn.external_source(name="classes", dtype=types.INT32, ndim=1)
        for step in (each.arguments for each in chosen):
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

        images = fn.resize(images, **self._resizing())
        return super()._outputs(images, [step for step in chosen if step.name in COLOURING_STEPS]), boxes, classes


def _as_request(source: Path | Pixels, limits: Limits) -> DecodeRequest | None:
    """Returns the request for DALI to decode a photo, or None if the input must be decoded here."""
    if not isinstance(source, Path):
        return None
    try:
        with blaming(source), source.open("rb") as file:
            data = read_photo(file, limits)
            request = None if data is None else request_for_photo(data, limits)
    except InputError:
        return None
    return request if isinstance(request, DecodeRequest) else None


def _as_bitmap(image: Pixels) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(buffer, "PPM")
    return buffer.getvalue()
