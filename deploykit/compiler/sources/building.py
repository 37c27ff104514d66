"""Finds the source that a model's name points to, and has it build the model."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from deploykit.common.config.sections import InputSettings, ModelSettings
from deploykit.compiler.checkpoints.file_kinds import SUFFIXES
from deploykit.compiler.checkpoints.filtering import tensors_of
from deploykit.compiler.checkpoints.reading import Checkpoint
from deploykit.compiler.sources import (
    cifar,
    factories,
    hf_models,
    on_backbones,
    temporal,
    timm_models,
    torchvision_models,
)
from deploykit.compiler.sources.blame import offending_line
from deploykit.compiler.sources.graph_files import source as graph_files
from deploykit.compiler.sources.graph_files.reading import graph_kind
from deploykit.compiler.sources.source import ModelRequest, SourceModel
from deploykit.errors import DeploykitError, ModelError, UnavailableError, UsageError, first_line
from deploykit.spelling import flag

log = logging.getLogger(__name__)

Builder = Callable[[ModelRequest], SourceModel]

_ON_BACKBONES: dict[str, Builder] = {"ssd": on_backbones.build_ssd, "fcn": on_backbones.build_fcn}
_BY_SCHEME = _ON_BACKBONES | {"torchvision": torchvision_models.build, "hf": hf_models.build}


def build_model(wanted: ModelSettings) -> tuple[SourceModel, list[Checkpoint] | None]:
    """Builds the named model, with its source's pretrained weights unless the user has a checkpoint or wants none.

    Returns:
        The model and None. Pretrained weights that need filtering come back as a checkpoint instead, beside a model
        without them.
    """
    kind, _, backbone = wanted.model.partition(":")
    if kind in temporal.KINDS:
        arguments = dict(wanted.model_args)
        divisor = arguments.pop("shift_div", 8) if kind == "tsm" else None
        built, checkpoints = build_model(wanted.model_copy(update={"model": backbone, "model_args": arguments}))
        frames = wanted.sampling.over(built.sampling).frames
        return temporal.over_time(built, kind, frames, divisor), checkpoints
    build, name = source_of(wanted.model)
    if build is graph_files.build:
        return _built(build, _request_for_file(wanted)), None
    if build is not factories.build:
        wanted = _with_class_count(wanted)
    empty = ModelRequest(name, pretrained=False, num_classes=wanted.num_classes, arguments=wanted.model_args)
    if wanted.wants_no_head or wanted.num_classes:  # otherwise the source decides whether there is a head
        empty = replace(empty, headless=wanted.wants_no_head)
    if wanted.checkpoint or not wanted.pretrained or build is cifar.build:
        return _built(build, empty), None
    if build is factories.build or build in _ON_BACKBONES.values():
        return _built(build, replace(empty, pretrained=True)), None

    try:
        pretrained = _built(build, replace(empty, pretrained=True, num_classes=None))
    except ModelError as error:
        if not wanted.allow_random_weights:
            raise
        log.warning("%s Going on without pretrained weights.", error)
        return _built(build, empty), None
    needs_filtering = wanted.num_classes or wanted.ignore or wanted.rename
    if pretrained.weights is not None and needs_filtering:
        tensors = {key: value for key, value in tensors_of(pretrained.module).items() if key not in pretrained.random}
        weights = Checkpoint(pretrained.weights, "", tensors, dict.fromkeys(tensors, ""), {})
        return _built(build, replace(empty, headless=pretrained.is_headless)), [weights]
    if wanted.num_classes:  # the library has no weights for it, and built it with its own number of classes
        return _built(build, empty), None
    return pretrained, None


def _request_for_file(wanted: ModelSettings) -> ModelRequest:
    shape = None
    if isinstance(wanted, InputSettings) and (size := wanted.input_size or wanted.resize_to):
        shape = (len(wanted.mean or "RGB"), *size)
    return ModelRequest(
        wanted.model, pretrained=True, arguments=wanted.model_args, allow_pickle=wanted.allow_pickle, input_shape=shape
    )


def _with_class_count(wanted: ModelSettings) -> ModelSettings:
    """Treats a class count among the model's arguments as `--num-classes`. A library would put in a random head."""
    arguments = dict(wanted.model_args)
    count = wanted.num_classes
    for key in ("num_classes", "num_labels"):
        if arguments.get(key):
            own = arguments.pop(key)
            count = count or own
    return wanted.model_copy(update={"model_args": arguments, "num_classes": count})


def source_of(model: str) -> tuple[Builder, str]:
    """Returns the function that builds this model, and the name to ask it for."""
    if model in cifar.DEPTHS:
        return cifar.build, model
    if not timm_models.is_known(model):  # a model's name wins over a file or folder that is called the same
        if os.path.isfile(model) and graph_kind(Path(model)):  # noqa: PTH113 - Path raises on a name that is too long
            return graph_files.build, model
        _refuse_a_path(model)
    scheme, colon, rest = model.partition(":")
    if not colon or scheme in timm_models.SCHEMES:
        return timm_models.build, model
    if model.startswith("hf:timm/"):
        name = rest.removeprefix("timm/")
        return timm_models.build, name if timm_models.is_known(name) else f"hf-hub:{rest}"
    if scheme in _BY_SCHEME:
        return _BY_SCHEME[scheme], rest
    return factories.build, model


def _built(build: Builder, request: ModelRequest) -> SourceModel:
    """Calls `build`, and turns any failure into an error of ours."""
    try:
        built = build(request)
    except UnavailableError as error:
        raise UnavailableError(f"Cannot load {request.name}: {error}.") from error
    except DeploykitError:
        raise
    except Exception as error:
        where = offending_line(error) if build is factories.build else ""
        advice = "; install it, or run from the folder that holds it" if isinstance(error, ModuleNotFoundError) else ""
        raise ModelError(f"Cannot load {request.name}{where}: {first_line(error)}{advice}.") from error
    if request.headless and build in (torchvision_models.build, cifar.build):  # the other libraries do it themselves
        return _without_head(built)
    return built


def _without_head(built: SourceModel) -> SourceModel:
    """Replaces the last layer by nothing. Raises UsageError unless that layer is linear."""
    layers = [(name, part) for name, part in built.module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    name, last = layers[-1]
    if not isinstance(last, nn.Linear):
        raise UsageError("This model's head is no linear layer; name a file.py:factory that returns its features.")
    built.module.set_submodule(name, nn.Identity())
    return replace(built, classes=None, is_headless=True)


def _refuse_a_path(model: str) -> None:
    """Raises UsageError, with what to write instead, if `model` is a folder, or a file that holds no graph."""
    path, is_file = Path(model), os.path.isfile(model)  # noqa: PTH113
    sources = "a timm name, torchvision:NAME, hf:NAME or file.py:factory"
    with_weights = f"a model's code ({sources}) with {flag('checkpoint', like='FILE')}"
    if os.path.isdir(path):  # noqa: PTH112
        raise UsageError(
            f"{model} is a folder; write hf:{model} if transformers saved it, or local-dir:{model} if timm did."
        )
    if ":" in model and not is_file:
        return
    if path.suffix == ".py":
        raise UsageError(f"Name the class or function in {model} that makes the model, as in {model}:Net.")
    if path.suffix in (".yaml", ".yml"):
        raise UsageError(f"{model} looks like a recipe; give it as {flag('recipe', model)}.")
    if not is_file and path.suffix in (".onnx", ".pt2", ".torchscript"):
        raise UsageError(f"There is no model file {model}; give its path, also if a checkpoint was trained from it.")
    if is_file or model.endswith(SUFFIXES):
        raise UsageError(f"{model} names a file, and not a model; export takes an ONNX file, or {with_weights}.")
