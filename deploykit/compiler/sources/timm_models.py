"""timm's models, and the `pretrained_cfg` convention by which any module can carry its settings."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset
from timm.layers import to_2tuple
from timm.models import get_deprecated_models, get_model_input_config
from torch import nn

from deploykit.common.core.classes import Classes
from deploykit.compiler.sources.source import ModelRequest, SourceModel, Transform
from deploykit.errors import UsageError, did_you_mean

log = logging.getLogger(__name__)

SCHEMES = ("hf-hub", "hf_hub", "local-dir")
"""timm's own prefixes for a model that is not in its registry."""


def is_known(name: str) -> bool:
    """Tells whether the registry has this name, or had it in an earlier version."""
    name = _current_name(name)
    architecture, _, tag = name.partition(".")
    return bool(timm.is_model(architecture) and (not tag or name in timm.list_pretrained(f"{architecture}.*")))


def _current_name(name: str) -> str:
    """Returns what timm now calls a model that it has renamed, and any other name as it is."""
    current: str = get_deprecated_models().get(name) or name
    if current == name or "." not in current:
        return current
    # timm's own table lags behind two tags: `.sam` has become `.sam_in1k`.
    return str(min(timm.list_pretrained(f"{current}*"), default=current))


def build(request: ModelRequest) -> SourceModel:
    """Builds a model of timm's registry, or one that is named with a prefix of `SCHEMES`."""
    name = request.name
    arguments = request.keywords
    if request.headless:
        arguments["num_classes"] = 0
    weights = f"timm:{name}" if request.pretrained else None
    if name.partition(":")[0] not in SCHEMES:
        if not is_known(name):
            hint = did_you_mean(name, timm.list_pretrained() if "." in name else timm.list_models())
            raise UsageError(f"timm has no model {name!r}{hint}; see `deploykit export --help` for other sources.")
        name = _current_name(name)
        if name != request.name:
            log.info("timm now calls %s %s.", request.name, name)
        config = timm.get_pretrained_cfg(name)
        has_weights = request.pretrained and config is not None and config.has_weights
        weights = f"timm:{config.hf_hub_id or config.url}" if has_weights else None
        if has_weights and config.hf_hub_id:
            cached = try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
            if isinstance(cached, str):  # or timm asks the hub about a file that it already has
                arguments.setdefault("pretrained_cfg_overlay", {"file": cached, "custom_load": False})

    create = partial(timm.create_model, name, pretrained=weights is not None, **arguments)
    module = create()
    random = _left_random(module, create) if weights and request.arguments else frozenset()
    own = config_of(module, request.arguments.get("img_size"))
    is_headless = not getattr(module, "num_classes", 0)  # with `features_only` it has no such attribute
    classes = None if is_headless else classes_of(own, module.num_classes)
    return SourceModel(
        module, weights, settings_of(own), classes, random=random, transform=transform_of(own), is_headless=is_headless
    )


def _left_random(module: nn.Module, create: Callable[[], nn.Module]) -> frozenset[str]:
    """Finds the tensors that timm's weights did not fit, which it keeps quiet about.

    They are the ones that differ in a second model.
    """
    with torch.random.fork_rng(devices=[]):
        second = create().state_dict()
    return frozenset(key for key, tensor in module.state_dict().items() if not torch.equal(tensor, second[key]))


def config_of(module: nn.Module, size: int | Sequence[int] | None = None) -> dict[str, Any]:
    """Returns a module's `pretrained_cfg`, with the input size that it was built for in place of its weights' size."""
    config = dict(getattr(module, "pretrained_cfg", None) or {})
    if "architecture" in config and len(config.get("input_size") or ()) == 3:
        size = size or get_model_input_config(module)["input_size"][1:]
        config["input_size"] = (config["input_size"][0], *to_2tuple(size))
    return config


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Describes the evaluation transform that timm makes from a `pretrained_cfg`, without its ImageNet defaults."""
    settings = {key: config[key] for key in ("mean", "std", "interpolation") if config.get(key) is not None}
    if not config.get("input_size"):
        return settings
    height, width = config["input_size"][-2:]
    settings["input_size"] = (height, width)
    if config.get("crop_pct"):
        mode = config.get("crop_mode")
        settings["resize"] = (math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"]))
        settings["keep_ratio"] = mode != "squash"
        settings["size_rounding"] = "floor" if height == width and mode != "border" else "nearest"
        if mode == "border" and "mean" in settings:
            settings["border"] = tuple(round(255 * value) for value in settings["mean"])
    return settings


def transform_of(config: Mapping[str, Any]) -> Transform | None:
    """Returns timm's evaluation transform, or None if the config has gaps, which timm would fill from ImageNet."""
    given = {key: config.get(key) for key in ("input_size", "interpolation", "mean", "std", "crop_pct")}
    if not all(given.values()):
        return None
    transform: Transform = create_transform(**given, crop_mode=config.get("crop_mode"))
    return transform


def classes_of(config: Mapping[str, Any], outputs: int | None) -> Classes | None:
    """Returns the config's class names or, for a timm model whose head is unchanged, those of its ImageNet subset."""
    names = config.get("label_names")
    if names:
        if isinstance(names, Mapping) and all(str(key).isdecimal() for key in names):  # indices, perhaps with gaps
            by_index = {int(index): name for index, name in names.items()}
            names = [by_index.get(index, index) for index in range(outputs or max(by_index) + 1)]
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
