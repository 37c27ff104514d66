"""Hugging Face vision models: `hf:OWNER/NAME[@REVISION]`, or `hf:FOLDER` from `save_pretrained`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from deploykit.core.classes import Classes
from deploykit.core.outputs import Score
from deploykit.core.sampling import Sampling
from deploykit.errors import ModelError
from deploykit.host.libraries import import_library
from deploykit.models.hf_processors import read_processor
from deploykit.models.source import ModelRequest, SourceModel
from deploykit.models.timm_models import config_of, imagenet_classes, settings_of, transform_of

log = logging.getLogger(__name__)

# The kinds of model, as transformers names their classes, each with its list of the configs that have one.
_CLASSIFYING = {
    "VideoClassification": "MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING",
    "ImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
}
_LOCATING = {
    "ObjectDetection": "MODEL_FOR_OBJECT_DETECTION_MAPPING",
    "SemanticSegmentation": "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING",
}


def build(request: ModelRequest) -> SourceModel:
    """Builds a transformers model, with the preprocessing and the labels of its repository."""
    transformers = import_library("transformers", "pip install transformers")
    load = _loader(request.name)
    with _quiet(transformers):
        config = load(transformers.AutoConfig)
        _override_config(config, request)
        kind = _kind_of(transformers, config, request.name)
        auto, for_video = getattr(transformers, f"AutoModelFor{kind}"), kind == "VideoClassification"
        is_headless = _is_headless(config, request)
        random = frozenset[str]()
        if request.pretrained:
            module, loading = load(auto, config=config, output_loading_info=True)
            random = frozenset(loading["missing_keys"])
        else:
            module = auto.from_config(config)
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
        score=_score(config),
        random=random,
        saved_names=_saved_names(module),
        transform=transform,
        is_headless=is_headless,
    )
    if not for_video:
        return built
    # A config gives the length of a clip, but not its stride.
    frames = getattr(config, "num_frames", None) or config.frames_per_clip
    return replace(built, clip_axes="tchw", sampling=Sampling(segments=frames))


def _kind_of(transformers: Any, config: Any, name: str) -> str:
    """One config may serve several kinds, as SegFormer's does. The class that it was saved from then decides."""
    kinds = [
        kind for kind, configs in (_CLASSIFYING | _LOCATING).items() if type(config) in getattr(transformers, configs)
    ]
    saved_from = (config.architectures or [config.model_type])[0]
    if not kinds or saved_from.endswith("ForSegmentation"):  # that is DETR's panoptic form
        raise ModelError(
            f"hf:{name} is a {saved_from}; only classifiers, detectors and semantic segmenters are supported."
        )
    return next((kind for kind in kinds if saved_from.endswith(kind)), kinds[0])


def _is_headless(config: Any, request: ModelRequest) -> bool:
    """A repository such as DINOv2's holds a backbone alone, which becomes a classifier only if one is asked for."""
    if request.headless is not None:
        return request.headless
    is_backbone = bool(config.architectures) and config.architectures[0].endswith("Model")
    return is_backbone and request.pretrained


def _backbone_of(classifier: Any, random: frozenset[str]) -> tuple[Any, frozenset[str]]:
    """Returns the model below the head, and those of its own tensors that are among the `random` ones."""
    if classifier.config.model_type == "timm_wrapper":
        classifier.timm_model.reset_classifier(0)
        return classifier, random & classifier.state_dict().keys()
    prefix = f"{classifier.base_model_prefix}."
    return classifier.base_model, frozenset(key.removeprefix(prefix) for key in random if key.startswith(prefix))


def _override_config(config: Any, request: ModelRequest) -> None:
    overrides = dict(request.arguments)
    if request.num_classes:
        overrides["num_labels"] = request.num_classes
    if overrides.get("num_labels") == config.num_labels:  # setting it would erase the names
        del overrides["num_labels"]
    config.update(overrides)
    if config.model_type == "timm_wrapper" and config.model_args:
        config.model_args.pop("num_classes", None)  # timm saves it there, and the wrapper passes it again


def _score(config: Any) -> Score:
    """Chooses how logits become scores, as transformers' own pipeline does."""
    if config.problem_type == "regression":
        return "none"
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return "sigmoid"
    return "softmax"


def _saved_names(module: Any) -> dict[str, str]:
    """Maps saved keys to the module's own: transformers 5 renamed many modules, but saves their old names."""
    from transformers.core_model_loading import revert_weight_conversion

    state = module.state_dict()
    own = {(tensor.data_ptr(), tensor.shape): key for key, tensor in state.items()}
    saved = {
        name: (tensor.data_ptr(), tensor.shape) for name, tensor in revert_weight_conversion(module, state).items()
    }
    return {name: own[identity] for name, identity in saved.items() if identity in own}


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
