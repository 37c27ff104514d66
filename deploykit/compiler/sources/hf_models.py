"""Hugging Face vision models: `hf:OWNER/NAME[@REVISION]`, or `hf:FOLDER` from `save_pretrained`."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

from deploykit.common.core.classes import Classes
from deploykit.common.core.sampling import Sampling
from deploykit.common.host.libraries import import_library
from deploykit.compiler.checkpoints.reading import Checkpoint
from deploykit.compiler.sources.hf_adapters import BACKBONE_ENDINGS, has_two_towers
from deploykit.compiler.sources.hf_processors import read_processor
from deploykit.compiler.sources.source import ModelRequest, SourceModel
from deploykit.compiler.sources.timm_models import config_of, imagenet_classes, settings_of, transform_of
from deploykit.errors import ModelError

log = logging.getLogger(__name__)

# The kinds of model, as transformers names their classes, each with its list of the configs that have one.
_KINDS = {
    "VideoClassification": "MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING",
    "ImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "ObjectDetection": "MODEL_FOR_OBJECT_DETECTION_MAPPING",
    "SemanticSegmentation": "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING",
}
_LOCATING = ("ObjectDetection", "SemanticSegmentation")
# Or a repository with only `.bin` weights makes transformers ask a hosted service to convert them.
_NO_CONVERSION = {"DISABLE_SAFETENSORS_CONVERSION": "1"}


def build(request: ModelRequest) -> SourceModel:
    """Builds a transformers model, with the preprocessing and the labels of its repository."""
    transformers = import_library("transformers", "pip install transformers")
    load = _loader(request.name)
    with _quiet(transformers), mock.patch.dict(os.environ, _NO_CONVERSION):
        config = load(transformers.AutoConfig)
        _override_config(config, request)
        kind = _kind_of(transformers, config)
        is_headless = request.headless
        if is_headless is None:  # a backbone alone, such as DINOv2's, gets a head only if that is asked for
            is_headless = _saved_from(config).endswith(BACKBONE_ENDINGS) and (request.pretrained or kind is None)
        model_class = _class_of(transformers, config, kind, is_headless, request.name)
        for_video = kind == "VideoClassification"
        random = frozenset[str]()
        if request.pretrained:
            module, loading = load(model_class, config=config, output_loading_info=True)
            random = frozenset(loading["missing_keys"])
        else:
            module = model_class._from_config(config)
        if is_headless:
            module, random = _backbone_of(module, random)
        if config.model_type == "timm_wrapper":
            own = config_of(module.timm_model) | dict(getattr(config, "pretrained_cfg", None) or {})
            settings, transform = settings_of(own), transform_of(own)
        else:
            settings, transform = read_processor(transformers, load, for_video, whole_image=kind in _LOCATING)
    built = SourceModel(
        module,
        weights=f"hf:{request.name}" if request.pretrained else None,
        settings=settings,
        classes=None if is_headless else _classes(config),
        random=random,
        saved_names=_saved_names(module),
        transform=transform,
        is_headless=is_headless,
        take_form_of=partial(_take_pooler_of, module) if is_headless else None,
    )
    if kind == "SemanticSegmentation" and _reduces_labels(transformers, load):
        classes = built.classes or Classes.numbered(config.num_labels)
        return replace(built, classes=classes.model_copy(update={"reduce_labels": True}))
    if not for_video:
        return built
    # A config gives the length of a clip, but not its stride.
    frames = getattr(config, "num_frames", None) or config.frames_per_clip
    return replace(built, clip_axes="tchw", sampling=Sampling(segments=frames))


def _kind_of(transformers: Any, config: Any) -> str | None:
    """Returns one of `_KINDS`, or None if the architecture has no such head.

    One config may serve several kinds, as SegFormer's does. The class that it was saved from then decides.
    """
    kinds = [kind for kind, configs in _KINDS.items() if type(config) in getattr(transformers, configs)]
    return next((kind for kind in kinds if _saved_from(config).endswith(kind)), kinds[0] if kinds else None)


def _reduces_labels(transformers: Any, load: Callable[..., Any]) -> bool:
    """Tells whether the processor counts a mask's classes from 1. Older repositories leave the `do_` out."""
    try:
        with _quiet(transformers):
            processor = load(transformers.AutoImageProcessor)
    except (OSError, ValueError):
        return False
    return any(getattr(processor, name, False) for name in ("do_reduce_labels", "reduce_labels"))


def _saved_from(config: Any) -> str:
    name: str = (config.architectures or [config.model_type])[0]
    return name


def _class_of(transformers: Any, config: Any, kind: str | None, is_headless: bool, name: str) -> Any:
    """Returns the class that the repository was saved from, unless it is to get another head than it has."""
    saved_from = _saved_from(config)
    saved_class = getattr(transformers, saved_from, None)
    is_backbone = saved_from.endswith(BACKBONE_ENDINGS) and config.model_type != "timm_wrapper"
    if is_headless and is_backbone and _takes_pixels(saved_class):
        return saved_class
    if kind is None or saved_from.endswith("ForSegmentation"):  # that is DETR's panoptic form
        raise ModelError(
            f"hf:{name} is a {saved_from}; only classifiers, backbones without a new head, detectors and semantic "
            "segmenters are supported."
        )
    with_heads = getattr(transformers, _KINDS[kind])[type(config)]
    choices = with_heads if isinstance(with_heads, tuple | list) else [with_heads]
    return saved_class if saved_class in choices else choices[0]


def _takes_pixels(model_class: Any) -> bool:
    is_visual = str(getattr(model_class, "main_input_name", "")).startswith("pixel_values")
    return is_visual or has_two_towers(model_class)


def _backbone_of(model: Any, random: frozenset[str]) -> tuple[Any, frozenset[str]]:
    """Returns the model without its head, and those of the tensors that are left which are among the `random` ones."""
    unloaded = {id(tensor) for key, tensor in model.state_dict(keep_vars=True).items() if key in random}
    if model.config.model_type == "timm_wrapper":
        model.timm_model.reset_classifier(0)
    elif any(f"For{kind}" in type(model).__name__ for kind in _KINDS):
        model = model.vision_model if model.base_model is model else model.base_model  # the former is CLIP's
    elif any(key.startswith("pooler.") for key in random):  # DINO's repositories have no weights for it
        model.pooler = None
    return model, frozenset(key for key, tensor in model.state_dict(keep_vars=True).items() if id(tensor) in unloaded)


def _take_pooler_of(backbone: Any, checkpoint: Checkpoint) -> None:
    """Removes a pooler that the checkpoint has no weights for."""
    has_weights = isinstance(getattr(backbone, "pooler", None), nn.Module) and backbone.pooler.state_dict()
    if has_weights and not any("pooler." in key for key in checkpoint.tensors):
        backbone.pooler = None


def _override_config(config: Any, request: ModelRequest) -> None:
    overrides = dict(request.arguments)
    if request.num_classes:
        overrides["num_labels"] = request.num_classes
    if overrides.get("num_labels") == config.num_labels:  # setting it would erase the names
        del overrides["num_labels"]
    config.update(overrides)
    if config.model_type == "timm_wrapper" and config.model_args:
        config.model_args.pop("num_classes", None)  # timm saves it there, and the wrapper passes it again


def _saved_names(module: Any) -> dict[str, str]:
    """Maps saved keys to the module's own: transformers 5 renamed many modules, but saves their old names."""
    from transformers.core_model_loading import revert_weight_conversion

    state = module.state_dict()
    own = {(tensor.data_ptr(), tensor.shape): key for key, tensor in state.items()}
    saved = revert_weight_conversion(module, state)
    return {name: key for name, tensor in saved.items() if (key := own.get((tensor.data_ptr(), tensor.shape)))}


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Silences transformers, whose load report repeats ours."""
    logs = transformers.utils.logging
    verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    try:
        if not log.isEnabledFor(logging.INFO):
            logs.disable_progress_bar()
        yield
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()


def _loader(name: str) -> Callable[..., Any]:
    """Returns a function that loads a part of this model, by one of transformers' Auto classes."""
    if Path(name).is_dir():
        repository, revision = name, ""
    else:
        repository, _, revision = name.partition("@")
    # A repository's own code is never run.
    fixed = {"revision": revision or "main", "trust_remote_code": False}

    def load(auto: Any, **options: Any) -> Any:
        try:  # the hub is asked only for what is not on this machine
            return auto.from_pretrained(repository, local_files_only=True, **fixed, **options)
        except OSError:
            return auto.from_pretrained(repository, **fixed, **options)

    return load


def _classes(config: Any) -> Classes | None:
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    if labels[0] == "LABEL_0":
        return None
    imagenet = imagenet_classes()
    if tuple(label.split(", ")[0] for label in labels[:100]) == imagenet.labels[:100] and len(labels) == 1000:
        aliases = tuple((short, *others) for short, others in zip(imagenet.labels, imagenet.aliases, strict=True))
        return Classes(labels=labels, aliases=aliases)
    return Classes(labels=labels)
