"""torchvision's one-stage detectors, as modules that take a normalised batch and return tensors of a fixed shape.

Their own `forward` takes a list of images, resizes it and runs non-maximum suppression, and no graph can hold that.
Their `transform` normalises and resizes after any of the user's, so it is called the inner transform.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.ssd import SSD
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import box_iou
from torchvision.transforms.functional import convert_image_dtype, to_tensor

from deploykit.compiler.sources.originals import Detections, Query, sharing_weights
from deploykit.compiler.sources.source import KnownDetector

_SMALLEST_RATIO = 1e-6


class AnchorDetector(nn.Module):
    """Scores a box for each anchor. It has the keys of the model that it is made of, so checkpoints fit both."""

    anchors: Tensor
    """x0, y0, x1 and y1 as fractions of the input. They are made when an input of a new size comes."""

    def __init__(self, model: SSD | RetinaNet) -> None:
        super().__init__()
        self.backbone: nn.Module = model.backbone
        self.head: nn.Module = model.head
        self.register_buffer("anchors", torch.empty(0, 4), persistent=False)
        self._size = (0, 0)
        self._divisor: int = model.transform.size_divisible
        self._make_anchors = model.anchor_generator.forward
        self._coder = model.box_coder
        self._matcher = model.proposal_matcher
        self._losses = model.compute_loss if isinstance(model, SSD) else model.head.compute_loss
        self.known = KnownDetector(
            box_format="xyxy",
            score="softmax" if isinstance(model, SSD) else "sigmoid",
            background="first" if isinstance(model, SSD) else "none",
            nms=model.nms_thresh,
            loss=self.loss,
            may_skip_class_0=True,
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        size = (int(images.shape[2]), int(images.shape[3]))
        below, beside = (-side % self._divisor for side in size)
        if below or beside:  # torchvision takes the anchors' strides from the padded size
            images = functional.pad(images, (0, beside, 0, below))
        features = self.backbone(images)
        levels = [features] if isinstance(features, Tensor) else list(features.values())
        if size != self._size:
            (in_pixels,) = self._make_anchors(ImageList(images[:1], [size]), [level.float() for level in levels])
            self.anchors, self._size = in_pixels / in_pixels.new_tensor(size[::-1] * 2), size
            self.level_sizes = [(int(level.shape[2]), int(level.shape[3])) for level in levels]
        outputs = self.head(levels)
        return {"logits": outputs["cls_logits"], "boxes": self._decoded(outputs["bbox_regression"])}

    def _anchor_centres_and_sizes(self) -> tuple[Tensor, Tensor]:
        starts, ends = self.anchors[:, :2], self.anchors[:, 2:]
        return (starts + ends) / 2, ends - starts

    def _decoded(self, offsets: Tensor) -> Tensor:
        """Turns offsets into boxes. One moves its anchor by a fraction of its size, and scales that exponentially."""
        centres, sizes = self._anchor_centres_and_sizes()
        offsets = offsets.to(sizes.dtype) / sizes.new_tensor(self._coder.weights)
        centres = centres + offsets[..., :2] * sizes
        halves = offsets[..., 2:].clamp(max=self._coder.bbox_xform_clip).exp() * (sizes / 2)
        return torch.cat([centres - halves, centres + halves], dim=-1)

    def _encoded(self, boxes: Tensor) -> Tensor:
        """Undoes `_decoded`."""
        centres, sizes = self._anchor_centres_and_sizes()
        starts, ends = boxes[..., :2], boxes[..., 2:]
        moved = ((starts + ends) / 2 - centres) / sizes
        scaled = ((ends - starts) / sizes).clamp(min=_SMALLEST_RATIO).log()
        return torch.cat([moved, scaled], dim=-1) * sizes.new_tensor(self._coder.weights)

    def as_head_outputs(self, logits: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        """Turns what `forward` returns back into what torchvision's head had given."""
        self.anchors = self.anchors.to(boxes.device)
        return {"cls_logits": logits.contiguous(), "bbox_regression": self._encoded(boxes)}

    def loss(self, logits: Tensor, boxes: Tensor, targets: list[dict[str, Tensor]]) -> Tensor:
        """Computes torchvision's own loss from the decoded boxes, which is all that a quantized copy returns."""
        outputs = self.as_head_outputs(logits, boxes)
        matches = []
        for target in targets:
            if len(target["boxes"]):
                matches.append(self._matcher(box_iou(target["boxes"], self.anchors)))
            else:
                matches.append(torch.full((len(self.anchors),), -1, device=boxes.device))
        losses = self._losses(targets, outputs, [self.anchors] * len(targets), matches)
        total: Tensor = losses["classification"] + losses["bbox_regression"]
        return total


def own_detections(model: SSD | RetinaNet, query: Query) -> Detections:
    """Calls the detector's own `forward`, at the size of the batch and with the normalisation left to it."""
    model = sharing_weights(model)
    height, width = query.batch.shape[2:]
    model.transform.fixed_size = (width, height)
    model.score_thresh = query.min_score
    transform = model.transform
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (transform.image_mean, transform.image_std))
    found: Detections = model(list(query.batch * std + mean))
    return found


def inner_settings(inner: GeneralizedRCNNTransform) -> dict[str, Any]:
    """Returns fields of `Preprocessing`, and `input_size`. A transform that keeps the aspect ratio gets a square."""
    size = _resized(inner, (inner.min_size[-1],) * 2)
    return {
        "input_size": size,
        "resize": size,
        "keep_ratio": False,
        "interpolation": "bilinear",
        "antialias": False,
        "mean": tuple(inner.image_mean),
        "std": tuple(inner.image_std),
    }


def followed_by_inner(outer: Mapping[str, Any], inner: GeneralizedRCNNTransform) -> dict[str, Any]:
    """Returns the settings of the user's transform, `outer`, followed by the detector's."""
    mean, std = np.array(outer["mean"]), np.array(outer["std"])
    size = _resized(inner, outer["input_size"])
    return dict(outer) | {
        "mean": tuple((mean + std * inner.image_mean).tolist()),
        "std": tuple((std * inner.image_std).tolist()),
        "inner_size": None if size == tuple(outer["input_size"]) else size,
    }


def inner_normalised(inner: GeneralizedRCNNTransform, image: Any) -> Any:
    """Normalises what the user's transform gave. Whole numbers are levels of 255, which a loader divides."""
    return inner.normalize(convert_image_dtype(torch.as_tensor(image)))


def inner_on_photo(inner: GeneralizedRCNNTransform, image: Image.Image) -> Any:
    """Returns what the detector makes of a photo, if it is held to the size of `inner_settings`."""
    height, width = inner_settings(inner)["input_size"]
    fixed = copy.copy(inner)
    fixed.fixed_size = (width, height)
    return fixed([to_tensor(image)])[0].tensors[0, :, :height, :width]


def _resized(inner: GeneralizedRCNNTransform, size: tuple[int, int]) -> tuple[int, int]:
    height, width = inner.resize(torch.zeros(1, *size))[0].shape[1:]
    return height, width
