"""The torch loader for detectors and segmenters, whose labels must move with the pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from deploykit.common.config import augmentation as steps
from deploykit.common.core.annotations import VOID, ClassMap, TrueBoxes, TrueMask
from deploykit.common.core.inputs import Pixels
from deploykit.compiler.training.augment import COLOURING_STEPS, build_transform, mean_colour
from deploykit.compiler.training.loaders import TorchLoader, TrainingBatch
from deploykit.compiler.training.samplers import Indices
from deploykit.compiler.training.seeding import seeded
from deploykit.compiler.training.targets import NO_OBJECTS, label_tensor
from deploykit.errors import UsageError
from deploykit.runtime.media.resize import Picture, fit
from deploykit.spelling import override

_MOVING = ("random_resized_crop", "pad_crop", "flip", "iou_crop", "zoom_out")


@dataclass(frozen=True, eq=False)
class _MovedMask(TrueMask):
    classes: ClassMap

    def read(self) -> ClassMap:
        return self.classes


class LocatedLoader(TorchLoader):
    """Moves the whole image first, then resizes it as the front end will, and changes its colours last."""

    def check(self) -> None:
        usable = (*_MOVING, *COLOURING_STEPS)
        for step in self.steps:
            if step.name not in usable:
                raise UsageError(f"{step.name} would leave boxes and masks behind; use some of {', '.join(usable)}.")
        for data in self.datasets:
            label = data.all_labels and data.all_labels[0]
            if isinstance(label, TrueMask) and label.is_guess and (self.sampler.settings.distill or 0) < 1:
                raise UsageError(
                    f"The masks of {data.path} hold one value more than there are classes; give "
                    f"{override('reduce_labels=true')} if 0 is void, or "
                    f"{override('reduce_labels=false')} if the highest value is."
                )

    def __getitem__(self, work: tuple[int, Indices]) -> TrainingBatch:
        seed, indices = work
        frontend = self.reader.frontend
        moves = [self._move(step.arguments) for step in self.steps if step.name in _MOVING]
        colouring = [step for step in self.steps if step.name in COLOURING_STEPS]
        colour = build_transform(colouring, frontend.spec, frontend.preprocessing)
        images, labels, sizes = [], [], []
        with seeded(seed):
            for whole, label in self.read(indices, seed, whole=True):
                pixels, label = _moved(whole, label, moves)
                rgb = pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
                fitted = fit(Picture.of(rgb), frontend.preprocessing, frontend.spec)
                images.append(colour(torch.tensor(fitted).movedim(-1, 0)))
                labels.append(label)
                sizes.append((pixels.shape[0], pixels.shape[1]))
        return TrainingBatch(self.normalised(images), label_tensor(labels, frontend.framings(sizes)))

    def _move(self, step: object) -> Callable[[Any], Any]:
        frontend = self.reader.frontend
        fill = {tv_tensors.Image: mean_colour(frontend.preprocessing), "others": VOID}
        transform: Callable[[Any], Any]
        match step:
            case steps.ResizedCrop():
                return partial(_random_crop, step)
            case steps.PadCrop():
                return lambda sample: v2.RandomCrop(sample["image"].shape[1:], step.padding, fill=fill)(sample)
            case steps.Flip():
                flips = {"horizontal": v2.RandomHorizontalFlip(1), "vertical": v2.RandomVerticalFlip(1)}
                transform = v2.RandomApply(
                    [flip for axis, flip in flips.items() if step.axes in (axis, "both")], step.p
                )
            case steps.IouCrop():
                transform = v2.RandomIoUCrop(min_scale=step.least_side)
            case _:
                assert isinstance(step, steps.ZoomOut)
                transform = v2.RandomZoomOut(fill, (1, step.most), step.p)
        return transform


def _random_crop(step: steps.ResizedCrop, sample: dict[str, Any]) -> dict[str, Any]:
    """It leaves the resize to the front end, because torchvision's would shift a mask by half a pixel."""
    window = v2.RandomResizedCrop.get_params(sample["image"], step.scale, step.ratio)
    return {name: v2.functional.crop(part, *window) for name, part in sample.items()}


def _moved(
    pixels: Pixels, label: TrueBoxes | TrueMask | None, moves: Sequence[Callable[[Any], Any]]
) -> tuple[Pixels, TrueBoxes | TrueMask | None]:
    boxes = label if isinstance(label, TrueBoxes) else NO_OBJECTS
    sample = {
        "image": tv_tensors.Image(torch.tensor(pixels).movedim(-1, 0)),
        "boxes": tv_tensors.BoundingBoxes(
            boxes.corners[~boxes.is_crowd], format="XYXY", canvas_size=pixels.shape[:2], dtype=torch.float32
        ),
    }
    if isinstance(label, TrueMask):
        sample["mask"] = tv_tensors.Mask(label.read())
        if sample["mask"].shape != pixels.shape[:2]:
            raise UsageError(f"{label} has another size than its image; resize one of them.")
    for move in moves:
        sample = move(sample)
    pixels = sample["image"].movedim(0, -1).numpy()
    if isinstance(label, TrueMask):
        return pixels, _MovedMask(sample["mask"].numpy())
    if isinstance(label, TrueBoxes):  # a box that a crop lost has no area now, and `label_tensor` drops it
        return pixels, TrueBoxes.of(sample["boxes"].double().numpy(), boxes.classes[~boxes.is_crowd])
    return pixels, None
