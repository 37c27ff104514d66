"""What a model of Ultralytics says about itself: in the metadata of an exported file, or as a module's attributes."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from deploykit.common.core.classes import Classes
from deploykit.compiler.sources.source import SourceModel
from deploykit.errors import ModelError

_THRESHOLD = 0.25
_GREY = 114
_TRIAL_SIZE = (128, 128)
_OTHER_TASKS = {"segment": "instance masks", "pose": "poses", "obb": "rotated boxes"}


def unsupported_head(gives: str) -> ModelError:
    return ModelError(
        f"The model's head gives {gives}, which deploykit does not support; export a model that gives plain boxes."
    )


def with_metadata(built: SourceModel, metadata: Mapping[str, str], channels: int) -> SourceModel:
    """Adds what an exported file says. Its values are Python's literals. YOLOv5 writes only `stride` and `names`."""
    if not {"stride", "names"} <= metadata.keys():
        return built
    try:
        facts = {key: ast.literal_eval(metadata[key]) for key in ("names", "imgsz") if key in metadata}
    except (ValueError, SyntaxError) as error:
        raise ModelError("The file's metadata `names` or `imgsz` is damaged; export the file again.") from error
    if "task" not in metadata and not _gives_boxes(built, channels):  # YOLOv5's classifiers have another preprocessing
        return replace(built, classes=_classes(facts["names"]))
    return _described(built, {**metadata, **facts}, channels)


@torch.no_grad()
def _gives_boxes(built: SourceModel, channels: int) -> bool:
    returned = built.module(torch.zeros(1, channels, *built.settings.get("input_size", _TRIAL_SIZE)))
    return bool(tree_leaves(returned)[0].ndim > 2)


def _classes(names: Any) -> Classes:
    labels = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
    return Classes(labels=tuple(map(str, labels)))


def is_from_ultralytics(module: nn.Module) -> bool:
    return type(module).__module__.startswith("ultralytics.") and hasattr(module, "names")


def with_attributes(built: SourceModel) -> SourceModel:
    """Adds what one of that package's modules says, and returns any other as it is."""
    module: Any = built.module
    if not is_from_ultralytics(module):
        return built
    head = type(module.model[-1]).__name__
    task = next((task for task in (*_OTHER_TASKS, "classify") if head.lower().startswith(task)), None)
    facts = {"names": module.names, "task": task, "head": head}
    if size := dict(getattr(module, "args", {})).get("imgsz"):
        facts["imgsz"] = (size, size) if isinstance(size, int) else size
    return _described(built, facts, module.yaml.get("channels", 3))


def _described(built: SourceModel, facts: Mapping[str, Any], channels: int) -> SourceModel:
    """Adds the class names, and the preprocessing and the threshold of that package's `predict`."""
    task = facts.get("task") or "detect"
    if task not in ("detect", "classify"):
        raise unsupported_head(_OTHER_TASKS.get(task, f"what Ultralytics calls {task!r}"))
    settings: dict[str, Any] = {"mean": (0.0,) * channels, "std": (1.0,) * channels, "interpolation": "bilinear"}
    settings |= ({"input_size": tuple(facts["imgsz"])} if "imgsz" in facts else {}) | built.settings
    if "input_size" in settings:
        settings["resize"] = settings["input_size"]
    built = replace(built, classes=_classes(facts["names"]), settings=settings)
    if task == "classify":
        return built
    resizing: dict[str, Any] = {"border": (_GREY,) * channels, "size_rounding": "nearest_by_scale"}
    if facts.get("head") == "RTDETRDecoder":
        resizing, built = {"keep_ratio": False}, replace(built, box_format="cxcywh")
    return replace(built, settings=settings | resizing | {"antialias": False}, threshold=_THRESHOLD)
