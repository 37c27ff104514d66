"""timm's models, and the `pretrained_cfg` convention by which any module can carry its settings."""

import math
from collections.abc import Mapping
from typing import Any

import timm
from huggingface_hub import try_to_load_from_cache
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset

from deploykit.errors import UsageError, did_you_mean
from deploykit.models.source import Built, Request, Transform
from deploykit.spec import Classes


def build(request: Request) -> Built:
    architecture, _, tag = request.name.partition(".")
    if not timm.is_model(architecture) or (tag and request.name not in timm.list_pretrained(f"{architecture}.*")):
        hint = did_you_mean(request.name, timm.list_pretrained() if tag else timm.list_models())
        raise UsageError(f"timm has no model {request.name!r}{hint}; see `deploykit export --help` for other sources.")
    config = timm.get_pretrained_cfg(request.name)
    arguments = request.keywords
    pretrained = request.pretrained and config is not None and config.has_weights
    if pretrained and config.hf_hub_id:
        cached = try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
        if isinstance(cached, str):  # or timm asks the hub about a file that it already has
            arguments["pretrained_cfg_overlay"] = {"file": cached, "custom_load": False}
    module = timm.create_model(request.name, pretrained=pretrained, **arguments)
    own = module.pretrained_cfg
    weights = f"timm:{config.hf_hub_id or config.url}" if pretrained else None
    return Built(module, weights, settings_of(own), classes_of(own, module.num_classes), transform=transform_of(own))


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The evaluation transform that timm makes from a `pretrained_cfg`, less timm's ImageNet defaults."""
    settings = {key: config[key] for key in ("mean", "std", "interpolation") if config.get(key) is not None}
    if config.get("input_size"):
        height, width = settings["input_size"] = tuple(config["input_size"][-2:])
        mode = config.get("crop_mode") or "center"
        if config.get("crop_pct") and mode in ("center", "squash"):
            settings["resize"] = (math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"]))
            settings["keep_ratio"] = mode == "center"
            settings["size_rounding"] = "floor" if height == width else "nearest"
    return settings


def transform_of(config: Mapping[str, Any]) -> Transform | None:
    """None unless the config says everything, since timm would fill the gaps with ImageNet's settings."""
    given = {key: config.get(key) for key in ("input_size", "interpolation", "mean", "std", "crop_pct")}
    if not all(given.values()) or "resize" not in settings_of(config):
        return None
    transform: Transform = create_transform(**given, crop_mode=config.get("crop_mode"))
    return transform


def classes_of(config: Mapping[str, Any], outputs: int | None) -> Classes | None:
    """Names in the config or, for one of timm's whose head is unchanged, those of its ImageNet subset."""
    if names := config.get("label_names"):
        return Classes(labels=tuple(map(str, names)))
    unchanged = "architecture" in config and outputs == config.get("num_classes")
    subset = infer_imagenet_subset(dict(config)) if unchanged else None
    return imagenet_classes(subset) if subset else None


def imagenet_classes(subset: str = "imagenet-1k") -> Classes:
    info = ImageNetInfo(subset)
    labels, aliases = [], []
    for wordnet_id in info.label_names():
        description = info.label_name_to_description(wordnet_id)
        label, *synonyms = description.split(", ")
        labels.append(label)
        aliases.append((wordnet_id, *synonyms, description) if synonyms else (wordnet_id,))
    return Classes(labels=tuple(labels), aliases=tuple(aliases))
