"""Recognises the libraries' models that no graph can hold as they are, however they were built, and adapts them.

An adapter works on a copy that shares the weights and keeps their keys. The model itself stays as the `Original`.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection, segmentation
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from deploykit.compiler.sources import hf_adapters
from deploykit.compiler.sources.detectors import AnchorDetector, inner_on_photo, inner_settings, own_detections
from deploykit.compiler.sources.originals import Original, sharing_weights
from deploykit.compiler.sources.source import SourceModel
from deploykit.errors import ModelError

_USUAL_FROZEN_EPSILON = 1e-5  # transformers writes it into `forward`
_SMALLEST_EPSILON = 1e-20  # RetinaNet's published weights have 0, which a real batch norm refuses in training
_ONE_STAGE = "use SSD, SSDLite, RetinaNet or a detector of the DETR family"
_SEGMENTERS = (segmentation.FCN, segmentation.DeepLabV3, segmentation.LRASPP)


class CoarseSegmenter(nn.Module):
    """A torchvision segmenter without its last step, which enlarges the logits. It keeps the model's keys."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone: nn.Module = model.backbone
        self.classifier: nn.Module = model.classifier
        self._takes_all_levels = isinstance(model, segmentation.LRASPP)
        if getattr(model, "aux_classifier", None) is not None:  # it never runs, and is kept only for its keys
            self.aux_classifier: nn.Module = model.aux_classifier.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        logits: Tensor = self.classifier(features if self._takes_all_levels else features["out"])
        return logits


def adapted(built: SourceModel) -> SourceModel:
    """Adapts a model whose weights are loaded, or returns it as it is if it needs no adapter."""
    module = built.module
    if isinstance(module, GeneralizedRCNN):
        raise two_stage_refusal(type(module).__name__)
    if isinstance(module, detection.FCOS):
        raise ModelError(f"FCOS is not supported; {_ONE_STAGE}.")
    if isinstance(module, SSD | detection.RetinaNet):
        built = _anchor_detector(built, module)
    elif any(type(module).forward is kind.forward for kind in _SEGMENTERS):  # a subclass's own `forward` stays
        original = Original(module, lambda query: module(query.batch)["out"])
        built = replace(built, module=CoarseSegmenter(module), original=original)
    else:
        built = hf_adapters.adapted(built)
    if built.detector:
        _unfreeze_norms(built.module)
    return built


def two_stage_refusal(name: str) -> ModelError:
    return ModelError(
        f"{name} is a two-stage detector, whose shapes depend on the image, so no static graph holds it; {_ONE_STAGE}."
    )


def _anchor_detector(built: SourceModel, model: SSD | detection.RetinaNet) -> SourceModel:
    detector = AnchorDetector(sharing_weights(model))
    original = Original(model, partial(own_detections, model))
    built = replace(built, module=detector, detector=detector.known, original=original)
    inner = model.transform
    settings = inner_settings(inner)
    if built.settings:  # its source, such as `ssd:`, says what the backbone takes
        return replace(built, settings=settings | built.settings)
    return replace(built, settings=settings, transform=partial(inner_on_photo, inner), inner_transform=inner)


def _unfreeze_norms(module: nn.Module) -> None:
    """Replaces each frozen batch norm, a product and a sum, by a real one, which folds into its convolution."""
    for name, child in module.named_children():
        if type(child).__name__.endswith("FrozenBatchNorm2d"):
            module.add_module(name, _as_batch_norm(child))
        else:
            _unfreeze_norms(child)


@torch.no_grad()
def _as_batch_norm(frozen: Any) -> nn.BatchNorm2d:
    epsilon = max(getattr(frozen, "eps", _USUAL_FROZEN_EPSILON), _SMALLEST_EPSILON)
    norm = nn.BatchNorm2d(len(frozen.weight), epsilon)
    for name in ("weight", "bias", "running_mean", "running_var"):
        getattr(norm, name).copy_(getattr(frozen, name))
    return norm
