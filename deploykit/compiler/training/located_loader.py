"""The torch loader for labels that must move with the pixels, such as boxes and masks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from deploykit.common.config import augmentation as steps
from deploykit.common.core.annotations import VOID
from deploykit.common.core.inputs import Pixels
from deploykit.compiler.training.augment import COLOURING_STEPS, build_transform, mean_colour
from deploykit.compiler.training.loaders import TorchLoader, TrainingBatch, label_tensor
from deploykit.compiler.training.samplers import Indices
from deploykit.compiler.training.seeding import seeded
from deploykit.errors import UsageError
from deploykit.runtime.media.resize import Picture, fit

_MOVING = ("random_resized_crop", "pad_crop", "flip", "iou_crop", "zoom_out")


class LocatedLoader(TorchLoader):
    """Moves the whole image first, then resizes it as the front end will, and changes its colours last."""

    def check(self) -> None:
        usable = (*_MOVING, *COLOURING_STEPS)
        for step in self.steps:
            if step.name not in usable:
                raise UsageError(f"{step.name} would leave boxes and masks behind; use some of {', '.join(usable)}.")

    def __getitem__(self, work: tuple[int, Indices]) -> TrainingBatch:
        seed, indices = work
        frontend = self.reader.frontend
        moves = [self._move(step.arguments) for step in self.steps if step.name in _MOVING]
        colouring = [step for step in self.steps if step.name in COLOURING_STEPS]
        colour = build_transform(colouring, frontend.spec, frontend.preprocessing)
        images, labels, sizes = [], [], []
        with seeded(seed):
            for whole, label in self.read(indices, seed):
                pixels, label = self._moved(whole, label, moves)
                rgb = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
                fitted = fit(Picture.of(rgb), frontend.preprocessing, frontend.spec)
                images.append(colour(torch.tensor(fitted).movedim(-1, 0)))
                labels.append(label)
                sizes.append((pixels.shape[0], pixels.shape[1]))
        return TrainingBatch(self.normalised(images), label_tensor(self.kind, labels, frontend.framings(sizes)))

    def _moved(self, pixels: Pixels, label: Any, moves: Sequence[Callable[[Any], Any]]) -> tuple[Pixels, Any]:
        size, shapes = pixels.shape[:2], {} if label is None else self.kind.shapes_of(label)
        boxes = shapes.get("boxes", np.empty((0, 4)))  # iou_crop asks for them, also of an input without a label
        sample = {
            "image": tv_tensors.Image(torch.tensor(pixels).movedim(-1, 0)),
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size, dtype=torch.float32),
        }
        if "points" in shapes:
            sample["points"] = tv_tensors.KeyPoints(shapes["points"], canvas_size=size, dtype=torch.float32)
        if "mask" in shapes:
            sample["mask"] = tv_tensors.Mask(shapes["mask"])
            if sample["mask"].shape != size:
                raise UsageError(f"{label} has another size than its image; resize one of them.")
        for move in moves:
            sample = move(sample)
        if label is not None:
            label = self.kind.moved(label, {name: sample[name].numpy() for name in shapes})
        return sample["image"].movedim(0, -1).numpy(), label

    def _move(self, step: object) -> Any:
        """Returns the transform of a sample that a step stands for."""
        fill = {tv_tensors.Image: mean_colour(self.reader.frontend.preprocessing), "others": VOID}
        match step:
            case steps.ResizedCrop():
                return partial(_random_crop, step)
            case steps.PadCrop():
                return lambda sample: v2.RandomCrop(sample["image"].shape[1:], step.padding, fill=fill)(sample)
            case steps.Flip():
                flips = {"horizontal": v2.RandomHorizontalFlip(1), "vertical": v2.RandomVerticalFlip(1)}
                return v2.RandomApply([flip for axis, flip in flips.items() if step.axes in (axis, "both")], step.p)
            case steps.IouCrop():
                return v2.RandomIoUCrop(min_scale=step.least_side)
        assert isinstance(step, steps.ZoomOut)
        return v2.RandomZoomOut(fill, (1, step.most), step.p)


def _random_crop(step: steps.ResizedCrop, sample: dict[str, Any]) -> dict[str, Any]:
    """Crops at random, and leaves the resize to the front end: torchvision's would shift a mask by half a pixel."""
    window = v2.RandomResizedCrop.get_params(sample["image"], step.scale, step.ratio)
    return {name: v2.functional.crop(part, *window) for name, part in sample.items()}
