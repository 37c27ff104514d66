"""The training loader on DALI. It takes the same sampler as the torch loader, so it shards and fills alike."""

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
from deploykit.common.core.geometry import ImageSize
from deploykit.common.core.inputs import Pixels
from deploykit.common.core.limits import Limits
from deploykit.common.host.cpu import cores
from deploykit.common.host.machine import Device
from deploykit.compiler.training.augment import COLOUR_AXES, COLOUR_SPREADS, mean_colour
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


class EncodedImage(NamedTuple):
    data: bytes
    size: ImageSize
    label: Any


class DaliLoader(Loader):
    """Decodes and augments in a DALI pipeline, on the GPU where the training runs on one."""

    def check(self) -> None:
        """Raises an error if DALI lacks a step that this run needs, or cannot run on this device."""
        if lacking := self._lacking():
            raise UsageError(f"The DALI loader lacks {' and '.join(lacking)} for this model; use train.loader: torch.")
        with explaining("The DALI loader cannot run"):
            DaliFrontEnd.require(Device.parse(str(self.device)))

    def _lacking(self) -> list[str]:
        spec, interpolation = self.reader.frontend.spec, self.reader.frontend.preprocessing.interpolation
        unusable = (*_LACKING, *_COLOUR_STEPS) if spec.channels == 1 else _LACKING
        lacking = [step.name for step in self.steps if step.name in unusable]
        if self.sees_whole_images and interpolation not in FILTERS:
            lacking.append(f"the {interpolation} filter")
        return [*lacking, "clips"] if spec.frames else lacking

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

        frontend = self.reader.frontend
        on_gpu = self.device.type == "cuda"

        def graph() -> Any:
            encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
            colours = types.RGB if frontend.spec.channels == 3 else types.GRAY
            return self._outputs(fn.decoders.image(encoded, device="mixed" if on_gpu else "cpu", output_type=colours))

        return pipeline_def(graph, enable_conditionals=True)(
            batch_size=self.sampler.settings.batch_size,
            num_threads=cores(),
            device_id=self.device.index if on_gpu else None,
            seed=seed,
            prefetch_queue_depth=1,
        )

    def _outputs(self, images: Any) -> Any:
        """Adds all that follows the decoder to the pipeline's graph."""
        return self._finished(images, self.steps)

    def _finished(self, images: Any, chosen: Sequence[steps.Step]) -> Any:
        """Adds the chosen steps, and then the normalisation."""
        from nvidia.dali import fn, types

        frontend = self.reader.frontend
        preprocessing = frontend.preprocessing
        for step in chosen:
            images = self._apply(step.arguments, images)
        if preprocessing.channel_order == "bgr" and frontend.spec.channels == 3:
            images = fn.color_space_conversion(images, image_type=types.RGB, output_type=types.BGR)
        return fn.crop_mirror_normalize(
            images,
            mean=[255 * value for value in preprocessing.mean],
            std=[255 * value for value in preprocessing.std],
            output_layout="HWC",
            dtype=types.FLOAT16 if self.dtype == torch.float16 else types.FLOAT,
        )

    def _flip_axes(self, step: steps.Flip) -> dict[str, Any]:
        from nvidia.dali import fn

        coin = fn.random.coin_flip(probability=step.p)
        return {axis: coin if step.axes in (axis, "both") else 0 for axis in ("horizontal", "vertical")}

    def _apply(self, step: object, images: Any) -> Any:
        """Adds one step of the augmentation to the pipeline's graph."""
        from nvidia.dali import fn, types
        from nvidia.dali.auto_aug import auto_augment, rand_augment

        spec = self.reader.frontend.spec
        preprocessing = self.reader.frontend.preprocessing
        size = (spec.height, spec.width)
        fill = mean_colour(preprocessing)
        grey = round(sum(fill) / len(fill))  # its automatic policies take one value

        def uniform(low: float, high: float, **options: Any) -> Any:
            return fn.random.uniform(range=(low, high), **options) if high > low else low

        if isinstance(step, steps.ResizedCrop):
            return fn.random_resized_crop(
                images,
                size=size,
                random_area=step.scale,
                random_aspect_ratio=step.ratio,
                interp_type=getattr(types, FILTERS[preprocessing.interpolation]),
                antialias=preprocessing.antialias,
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
