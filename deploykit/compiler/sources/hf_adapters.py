"""Adapts the models of transformers that need more than a call with the pixels, or give more than a graph should."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deploykit.common.core.outputs import Score
from deploykit.common.host.libraries import import_library
from deploykit.compiler.sources.hf_processors import ProcessorTransform
from deploykit.compiler.sources.originals import Detections, Original, Query, sharing_weights
from deploykit.compiler.sources.source import KnownDetector, SourceModel

BACKBONE_ENDINGS = ("Model", "ModelWithProjection")
"""How transformers ends the name of a class without a head."""

_READ_AS_RT_DETR = ("rt_detr_v2", "d_fine")  # their repositories name its processor, but transformers lists none


def adapted(built: SourceModel) -> SourceModel:
    """Adapts a model of transformers or notes how it is read, and returns any other model as it is."""
    model: Any = built.module
    names = [kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")]
    if not names or names[0].endswith("PreTrainedModel"):  # the latter is only the base of a user's own class
        return built
    if names[0].endswith("ForObjectDetection"):
        return _detector(built, model)
    if names[0].endswith("ForSemanticSegmentation"):
        processor = _processor(built, model)
        return replace(built, original=Original(model, processor and partial(_own_masks, model, processor)))
    if "Classification" in names[0]:
        return replace(built, score=_score(model.config))
    if has_two_towers(model) and type(model).forward.__module__.startswith("transformers."):
        original = Original(model, lambda query: model.get_image_features(pixel_values=query.batch).pooler_output)
        return replace(built, module=_image_tower(model), original=original, is_headless=True)
    is_backbone = type(model).__name__ == names[0] and names[0].endswith(BACKBONE_ENDINGS)  # a subclass may add a head
    return replace(built, is_headless=built.is_headless or is_backbone)


def has_two_towers(model: object) -> bool:
    """Tells whether a model, or its class, embeds both images and text, as CLIP does."""
    return hasattr(model, "get_image_features") and hasattr(model, "get_text_features")


def _score(config: Any) -> Score:
    """Chooses how logits become scores, as transformers' own pipeline does."""
    if config.problem_type == "regression":
        return "none"
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return "sigmoid"
    return "softmax"


def _processor(built: SourceModel, model: Any) -> Any:
    """Returns the repository's image processor, else the usual one for such a model, and else None."""
    if isinstance(built.transform, ProcessorTransform):
        return built.transform.processor
    transformers = import_library("transformers", "pip install transformers")
    if model.config.model_type in _READ_AS_RT_DETR:
        return transformers.RTDetrImageProcessor()
    processors = transformers.IMAGE_PROCESSOR_MAPPING
    return processors[type(model.config)]["torchvision"]() if type(model.config) in processors else None


def _detector(built: SourceModel, model: Any) -> SourceModel:
    module = sharing_weights(model)
    # Only a processor that pads gives a mask. Padding that `pad_at` asks for is part of the image.
    pads = built.settings.get("pad_at") == "corner"
    takes_mask = pads and "pixel_mask" in inspect.signature(model.forward).parameters
    if takes_mask:
        one_level = 1 / (255 * min(built.settings["std"]))  # since the padding is rounded to 8 bits
        module.register_forward_pre_hook(partial(_add_pixel_mask, one_level), with_kwargs=True)
    processor = _processor(built, model)
    original = Original(model, processor and partial(_own_detections, model, processor, takes_mask))
    return replace(built, module=module, detector=_known_detector(model), original=original)


def _known_detector(model: Any) -> KnownDetector:
    """Tells DETR, which has a last class for "no object", from its successors, which use a sigmoid."""
    heads = [part for name, part in model.named_modules() if "class" in name and isinstance(part, nn.Linear)]
    if heads and heads[-1].out_features == model.config.num_labels + 1:
        return KnownDetector("cxcywh", "softmax", "last")
    return KnownDetector("cxcywh", "sigmoid", "none")


def _own_detections(model: Any, processor: Any, takes_mask: bool, query: Query) -> Detections:
    outputs = model(query.batch, pixel_mask=query.content) if takes_mask else model(query.batch)
    sizes = [query.batch.shape[2:]] * len(query.batch)
    found: Detections = processor.post_process_object_detection(outputs, threshold=query.min_score, target_sizes=sizes)
    return found


def _own_masks(model: Any, processor: Any, query: Query) -> Tensor:
    outputs = model(query.batch)
    if model.config.num_labels == 1:  # the processor would take the best of this one class
        logits: Tensor = outputs.logits
        return logits
    sizes = [query.batch.shape[2:]] * len(query.batch)
    return torch.stack(processor.post_process_semantic_segmentation(outputs, target_sizes=sizes))


def _add_pixel_mask(tolerance: float, _: nn.Module, inputs: tuple[Tensor], keywords: dict[str, Any]) -> Any:
    """Gives a detector, as a hook, the `pixel_mask` of its processor, although a graph takes only the pixels.

    The padding is the last rows and columns that hold nothing but zeros, once they are normalised.
    """

    def content(lines: Tensor) -> Tensor:
        positions = torch.arange(lines.shape[1], device=lines.device, dtype=lines.dtype)
        last = (positions * (lines > tolerance).to(lines.dtype)).amax(dim=1, keepdim=True)
        return (positions <= last).to(lines.dtype)

    strength = inputs[0].abs().amax(dim=1)
    rows, columns = content(strength.amax(dim=2)), content(strength.amax(dim=1))
    return inputs, keywords | {"pixel_mask": rows[:, :, None] * columns[:, None, :]}


def _image_tower(model: Any) -> nn.Module:
    """Returns a model such as CLIP without its text tower, whose `forward` gives the image features."""
    tower: nn.Module = sharing_weights(model)
    for name in [name for name, _ in tower.named_children() if name.startswith("text_")]:
        delattr(tower, name)
    tower.forward = partial(_image_features, tower)
    return tower


def _image_features(tower: Any, images: Tensor) -> Tensor:
    features: Tensor = tower.get_image_features(pixel_values=images).pooler_output
    return features
