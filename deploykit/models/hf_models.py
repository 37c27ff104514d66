"""Hugging Face image and video classifiers: `hf:OWNER/NAME[@REVISION]`, or `hf:FOLDER` from `save_pretrained`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import ValidationError

from deploykit.core.classes import Classes
from deploykit.core.inputs import InputSpec
from deploykit.core.outputs import Score
from deploykit.core.preprocessing import Preprocessing
from deploykit.core.sampling import Sampling
from deploykit.errors import ModelError
from deploykit.host.libraries import import_library
from deploykit.media.resize import Picture, fit
from deploykit.models.source import ModelRequest, SourceModel, Transform
from deploykit.models.timm_models import config_of, imagenet_classes, settings_of, transform_of

log = logging.getLogger(__name__)

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}
_WARP_FROM = 384  # ConvNeXt's processor, which ResNets share, stops cropping at this size
_PIXEL_LIMIT = 1.0  # of 255, on average


def build(request: ModelRequest) -> SourceModel:
    transformers = import_library("transformers", "pip install transformers")
    load = _loader(request.name)
    with _quiet(transformers):
        overrides = request.arguments | ({"num_labels": request.num_classes} if request.num_classes else {})
        config = load(transformers.AutoConfig)
        if overrides.get("num_labels") == config.num_labels:  # setting it would erase the names
            del overrides["num_labels"]
        config.update(overrides)
        if config.model_type == "timm_wrapper" and config.model_args:
            config.model_args.pop("num_classes", None)  # timm saves it there, and the wrapper passes it again
        for_video = type(config) in transformers.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING
        if not for_video and type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            kind = (config.architectures or [config.model_type])[0]
            raise ModelError(f"hf:{request.name} is a {kind}; only image and video classifiers are supported.")
        auto = (
            transformers.AutoModelForVideoClassification if for_video else transformers.AutoModelForImageClassification
        )
        random = frozenset[str]()
        if request.pretrained:
            module, loading = load(auto, config=config, output_loading_info=True)
            random = frozenset(loading["missing_keys"])
        else:
            module = auto.from_config(config)
        if config.model_type == "timm_wrapper":
            own = config_of(module.timm_model) | dict(getattr(config, "pretrained_cfg", None) or {})
            settings, transform = settings_of(own), transform_of(own)
        else:
            settings, transform = _preprocessing(transformers, load, for_video)
    # As transformers' own pipeline decides.
    multi_label = config.problem_type == "multi_label_classification" or config.num_labels == 1
    score: Score = "none" if config.problem_type == "regression" else "sigmoid" if multi_label else "softmax"
    weights = f"hf:{request.name}" if request.pretrained else None
    built = SourceModel(module, weights, settings, _classes(config), score, random, _saved_names(module), transform)
    if not for_video:
        return built
    # A config gives the length of a clip, but not its stride.
    frames = getattr(config, "num_frames", None) or config.frames_per_clip
    return replace(built, clip_axes="tchw", sampling=Sampling(segments=frames))


def _saved_names(module: Any) -> dict[str, str]:
    """transformers 5 renamed many modules, but still saves them under their old names."""
    from transformers.core_model_loading import revert_weight_conversion

    state = module.state_dict()
    own = {(tensor.data_ptr(), tensor.shape): key for key, tensor in state.items()}
    saved = {
        name: (tensor.data_ptr(), tensor.shape) for name, tensor in revert_weight_conversion(module, state).items()
    }
    return {name: own[identity] for name, identity in saved.items() if identity in own}


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Its load report repeats ours."""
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
    """A function that loads a part of this model, by one of transformers' Auto classes."""
    repository, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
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


def _preprocessing(
    transformers: Any, load: Callable[..., Any], for_video: bool
) -> tuple[dict[str, Any], Transform | None]:
    """The processor's settings, and the processor as a transform. Without one there are none, and the user is asked."""
    for auto in (transformers.AutoImageProcessor, *([transformers.AutoVideoProcessor] if for_video else [])):
        try:
            processor = load(auto)
        except (OSError, ValueError):
            continue
        transform = partial(_processed, processor, auto is transformers.AutoVideoProcessor)
        settings = _checked_settings(processor, transform)
        return settings, transform if settings else None
    return {}, None


def _processed(processor: Any, takes_videos: bool, image: Image.Image) -> Any:
    if takes_videos:
        return processor([[image]], return_tensors="pt")["pixel_values_videos"][0, 0]
    return processor(image, return_tensors="pt")["pixel_values"].flatten(0, -4)[0]


def _checked_settings(processor: Any, transform: Transform) -> dict[str, Any]:
    """Processors have many dialects, so what was read from one is tried against the processor itself."""
    noise = np.random.default_rng(0).integers(0, 256, (90, 130, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((523, 361), Image.Resampling.BICUBIC)
    theirs = np.asarray(transform(image))
    try:
        settings = _settings(processor)
        steps = Preprocessing(**settings)
        spec = InputSpec(height=theirs.shape[-2], width=theirs.shape[-1])
        ours = steps.normalise(fit(Picture.of(np.asarray(image)), steps, spec)[None])
        if np.abs(ours - theirs).mean() * 255 * np.mean(steps.std) < _PIXEL_LIMIT:
            return settings | {"input_size": (spec.height, spec.width)}
    except (KeyError, TypeError, ValueError, ValidationError):
        pass
    log.warning("The steps of %s cannot be reproduced, so its settings are not used.", type(processor).__name__)
    return {}


def _settings(processor: Any) -> dict[str, Any]:
    own = processor.to_dict()
    size = {key: value for key, value in dict(own["size"]).items() if value}
    if "shortest_edge" not in size:
        resize, keep_ratio = (size["height"], size["width"]), False
    else:
        side, share = size["shortest_edge"], own.get("crop_pct")
        keep_ratio = not share or side < _WARP_FROM
        resize = (int(side / share) if share and keep_ratio else side,) * 2
    # Our mean and deviation are on a scale of 0 to 1, whatever the processor rescales to.
    unit = 255 * (own["rescale_factor"] if own.get("do_rescale") else 1)
    mean, std = (own["image_mean"], own["image_std"]) if own.get("do_normalize") else (0, 1)
    mean = np.add(mean, bool(own.get("offset")))  # ViViT's processor subtracts 1 after it rescales
    return {
        "resize": resize,
        "keep_ratio": keep_ratio,
        "interpolation": _PILLOW_FILTERS[int(own["resample"])],
        "offset_rounding": "floor",
        "channel_order": "bgr" if own.get("do_flip_channel_order") else "rgb",
        "mean": (np.broadcast_to(mean, 3) / unit).tolist(),
        "std": (np.broadcast_to(std, 3) / unit).tolist(),
    }
