"""torchvision's models: `torchvision:NAME`, or `torchvision:NAME.WEIGHTS` for other than the default weights."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torchvision
from torch import nn
from torchvision.models.detection import ssdlite
from torchvision.models.detection._utils import retrieve_out_channels

from deploykit.common.core.classes import Classes
from deploykit.common.core.sampling import Sampling
from deploykit.compiler.checkpoints.reading import Checkpoint
from deploykit.compiler.sources.adapters import two_stage_refusal
from deploykit.compiler.sources.pipelines import on_photo, read_geometry
from deploykit.compiler.sources.source import ModelRequest, SourceModel
from deploykit.compiler.sources.timm_models import imagenet_classes
from deploykit.errors import UsageError, did_you_mean
from deploykit.spelling import override

_LAST_KERNEL_OF_A_FULL_TAIL = (960, 160, 1, 1)


def build(request: ModelRequest) -> SourceModel:
    """Builds a torchvision model, with the preprocessing and the labels that its weights were published with."""
    name, _, tag = request.name.partition(".")
    for_video = torchvision.models.list_models(module=torchvision.models.video)
    detectors = torchvision.models.list_models(module=torchvision.models.detection)
    segmenters = torchvision.models.list_models(module=torchvision.models.segmentation)
    known = torchvision.models.list_models(module=torchvision.models) + for_video + detectors + segmenters
    if name not in known:
        raise UsageError(f"torchvision has no model {name!r}{did_you_mean(name, known)}.")
    if "rcnn" in name:  # before its weights are downloaded
        raise two_stage_refusal(name)
    choices = torchvision.models.get_model_weights(name).__members__
    if (tag or "DEFAULT") not in choices:
        raise UsageError(f"torchvision's {name} has no weights {tag!r}; it has {', '.join(choices)}.")
    weights = choices[tag or "DEFAULT"]
    classes = Classes(labels=tuple(weights.meta["categories"]))
    if name in ("googlenet", "inception_v3") and not request.pretrained and "transform_input" not in request.arguments:
        raise UsageError(
            f"{name} renormalises its input if it was built from torchvision's weights, and a checkpoint does not "
            f"say so; give {override('model_args.transform_input=true')} or false, as in training."
        )
    keywords = request.keywords
    if name in detectors or name in segmenters:  # or it downloads a backbone whose weights are then replaced
        keywords.setdefault("weights_backbone", None)
    if name.startswith("vit_") and not request.pretrained:  # it takes this from the weights only if it loads them
        keywords.setdefault("image_size", weights.meta["min_size"][0])
    module = torchvision.models.get_model(name, weights=weights if request.pretrained else None, **keywords)
    source = weights.url if request.pretrained else None
    if name in detectors:  # it holds its preprocessing itself, and `adapters.py` reads it there
        take_form_of = partial(_take_tail_of, module) if name.startswith("ssdlite") else None
        return SourceModel(module, source, classes=classes, take_form_of=take_form_of)

    transform = weights.transforms()
    settings = read_geometry(transform) | {"mean": transform.mean, "std": transform.std}
    if name in segmenters:  # its transform keeps the aspect ratio, so it is no reference for a graph of one shape
        return SourceModel(module, source, settings, classes)
    built = SourceModel(module, source, settings, classes, transform=partial(on_photo, transform))
    if name in for_video:
        return replace(built, clip_axes="cthw", sampling=_published_sampling(weights.meta["_docs"]))
    return replace(built, classes=Classes(labels=classes.labels, aliases=imagenet_classes().aliases))


def _take_tail_of(model: Any, checkpoint: Checkpoint) -> None:
    """Gives SSDLite a full tail if the checkpoint has one, as it does if it started from ImageNet's backbone."""
    if all(tensor.shape != _LAST_KERNEL_OF_A_FULL_TAIL for tensor in checkpoint.tensors.values()):
        return
    own = next(part for part in model.modules() if isinstance(part, nn.BatchNorm2d))
    norm = partial(nn.BatchNorm2d, eps=own.eps, momentum=own.momentum)
    full = torchvision.models.mobilenet_v3_large(norm_layer=norm)
    model.backbone = ssdlite._mobilenet_extractor(full, trainable_layers=6, norm_layer=norm)
    channels = retrieve_out_channels(model.backbone, model.transform.fixed_size)
    anchors, classes = model.anchor_generator.num_anchors_per_location(), model.head.classification_head.num_columns
    model.head = ssdlite.SSDLiteHead(channels, anchors, classes, norm)


def _published_sampling(description: str) -> Sampling:
    """Reads the sampling of clips from the weights' description, since torchvision states it only in prose.

    It gives a frame rate, so the stride is for video at 30 frames a second.
    """
    stated = {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)`", description)}
    return Sampling(
        segments=1,
        frames_per_segment=int(stated["clip_len"]),
        stride=round(30 / stated["frame_rate"]),
        clips=int(stated["clips_per_video"]),
    )
