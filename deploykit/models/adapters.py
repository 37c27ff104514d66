"""Recognises the libraries' detectors and segmenters, however they were built, and makes them exportable."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection, segmentation
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from deploykit.errors import ModelError
from deploykit.models.detectors import AnchorDetector
from deploykit.models.source import KnownDetector, SourceModel

_USUAL_FROZEN_EPSILON = 1e-5  # transformers writes it into `forward`
_ONE_STAGE = "use SSD, SSDLite, RetinaNet or a detector of the DETR family"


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
    """Returns any other model as it is. Raises ModelError for a detector of a kind that cannot be exported."""
    module = built.module
    if isinstance(module, GeneralizedRCNN):
        raise two_stage_refusal(type(module).__name__)
    if isinstance(module, detection.FCOS):
        raise ModelError(f"FCOS is not supported; {_ONE_STAGE}.")
    if isinstance(module, SSD | detection.RetinaNet):
        built = replace(built, module=AnchorDetector(module), settings=_settings_of(module.transform) | built.settings)
    elif isinstance(module, segmentation.FCN | segmentation.DeepLabV3 | segmentation.LRASPP):
        return replace(built, module=CoarseSegmenter(module))

    if isinstance(built.module, AnchorDetector):
        built = replace(built, detector=built.module.known)
    elif type(module).__name__.endswith("ForObjectDetection"):
        built = replace(built, detector=_of_transformers(module))
    if built.detector:
        _unfreeze_norms(built.module)
    return built


def two_stage_refusal(name: str) -> ModelError:
    return ModelError(
        f"{name} is a two-stage detector, whose shapes depend on the image, so no static graph holds it; {_ONE_STAGE}."
    )


def _settings_of(transform: Any) -> dict[str, Any]:
    """What a torchvision detector does to its input. One that keeps the aspect ratio gets a square, to be static."""
    if transform.fixed_size:
        width, height = transform.fixed_size
    else:
        width = height = transform.min_size[-1]
    return {
        "input_size": (height, width),
        "resize": (height, width),
        "keep_ratio": False,
        "interpolation": "bilinear",
        "antialias": False,
        "mean": tuple(transform.image_mean),
        "std": tuple(transform.image_std),
    }


def _of_transformers(module: Any) -> KnownDetector:
    """DETR itself has a last class for "no object". Its successors score each class with a sigmoid."""
    heads = [part for name, part in module.named_modules() if "class" in name and isinstance(part, nn.Linear)]
    if heads and heads[-1].out_features == module.config.num_labels + 1:
        return KnownDetector("cxcywh", "softmax", "last")
    return KnownDetector("cxcywh", "sigmoid", "none")


def _unfreeze_norms(module: nn.Module) -> None:
    """Detectors write a frozen batch norm as a product and a sum. Only a real one folds into its convolution."""
    for name, child in module.named_children():
        if type(child).__name__.endswith("FrozenBatchNorm2d"):
            module.add_module(name, _as_batch_norm(child))
        else:
            _unfreeze_norms(child)


@torch.no_grad()
def _as_batch_norm(frozen: Any) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(len(frozen.weight), getattr(frozen, "eps", _USUAL_FROZEN_EPSILON))
    for name in ("weight", "bias", "running_mean", "running_var"):
        getattr(norm, name).copy_(getattr(frozen, name))
    return norm
