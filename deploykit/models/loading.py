"""From a model's settings to a model in evaluation mode whose every weight is accounted for."""

import copy
import hashlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deploykit.bundle.origin import Origin, WeightSource
from deploykit.checkpoints.filtering import LoadReport, load_checkpoints, tensors_of
from deploykit.checkpoints.reading import Checkpoint, read_checkpoint
from deploykit.config.sections import ModelSettings
from deploykit.core.classes import Classes
from deploykit.core.inputs import ClipAxes
from deploykit.core.outputs import Score
from deploykit.core.sampling import Sampling
from deploykit.errors import DeploykitError, ModelError, UnavailableError, first_line, some
from deploykit.host.textfiles import as_text
from deploykit.models import cifar, factories, hf_models, temporal, timm_models, torchvision_models
from deploykit.models.blame import offending_line
from deploykit.models.paths import refuse_a_path
from deploykit.models.source import ModelRequest, SourceModel, Transform

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module
    origin: Origin
    settings: dict[str, Any]
    classes: Classes | None
    score: Score
    clip_axes: ClipAxes | None
    sampling: Sampling
    transform: Transform | None
    own_labels: bool = False
    """Whether `classes` came with the loaded weights, and not only with the architecture."""

    def with_settings(self, settings: dict[str, Any], classes: Classes) -> "LoadedModel":
        return replace(self, settings=settings, classes=classes, own_labels=True, transform=None)


def load_model(wanted: ModelSettings, given: nn.Module | None = None) -> LoadedModel:
    """A module that is `given` is copied, so that the caller's stays as it was."""
    checkpoints: Iterable[Checkpoint] | None = None
    if given is None:
        name = as_text(Path(wanted.model).name) if ".py:" in wanted.model else as_text(wanted.model)
        built, checkpoints = _from_source(wanted)
    else:
        name = type(_bare(given)).__name__
        built = factories.described(_copy_of(_bare(given)), None if wanted.checkpoint else "a module")
    module = _bare(built.module).cpu().float()

    if wanted.checkpoint:
        checkpoints = (read_checkpoint(address, wanted.allow_pickle) for address in wanted.checkpoint)
    with factories.importable(backbone_of(wanted.model)):  # a whole pickled model names its class
        outcome = (
            _as_built(built, module, wanted)
            if checkpoints is None
            else load_checkpoints(module, checkpoints, wanted, built.saved_names)
        )
    module.eval()  # only now, since some modules fold their weights as they leave training
    if outcome.unloaded and not wanted.allow_random_weights:
        remedy = outcome.hint or "give a --checkpoint that holds them"
        raise ModelError(
            f"{len(outcome.unloaded)} tensors of {name} would stay random ({some(outcome.unloaded, 3)}); {remedy}. "
            "To export them as they are, pass --allow-random-weights."
        )
    if outcome.unloaded:
        log.warning("%d tensors are random: %s.", len(outcome.unloaded), some(outcome.unloaded))
    origin = Origin(
        name=name,
        weights=tuple(outcome.reports),
        weights_sha256=_digest(module),
        random_weights=tuple(outcome.unloaded),
    )
    return LoadedModel(
        module,
        origin,
        built.settings,
        built.classes,
        wanted.score or built.score,
        wanted.clip_axes or built.clip_axes,
        wanted.sampling.over(built.sampling),
        built.transform,
    )


def backbone_of(model: str) -> str:
    kind, _, rest = model.partition(":")
    return rest if kind in temporal.KINDS else model


def is_factory(model: str) -> bool:
    """Whether loading this model runs the user's own code."""
    backbone = backbone_of(model)
    return is_factory(backbone) if backbone != model else _source_of(model)[0] is factories.build


def _bare(module: nn.Module) -> nn.Module:
    """The model inside DataParallel, DDP or torch.compile."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _bare(module.module)
    return _bare(module.get_submodule("_orig_mod")) if hasattr(module, "_orig_mod") else module


def _copy_of(module: nn.Module) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError(
            "This is a TorchScript program, which cannot be captured; give the nn.Module that it came from."
        )
    # Weight norm and pruning keep a computed weight as an attribute, and deepcopy refuses a computed tensor.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in (*vars(part).values(), *part.buffers(recurse=False))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, computed)
    except Exception as error:
        raise ModelError(
            f"The module cannot be copied ({first_line(error)}); name a function that builds it, as file.py:factory."
        ) from error


def _as_built(built: SourceModel, module: nn.Module, wanted: ModelSettings) -> LoadReport:
    if wanted.ignore or wanted.rename or wanted.ema or wanted.checkpoint_key:
        log.warning("There is no checkpoint, so --ignore, --rename, --ema and --checkpoint-key do nothing.")
    if built.weights is None:
        return LoadReport(unloaded=list(tensors_of(module)))
    return LoadReport([WeightSource(source=built.weights)], [key for key in tensors_of(module) if key in built.random])


def _from_source(wanted: ModelSettings) -> tuple[SourceModel, list[Checkpoint] | None]:
    """Pretrained weights that need filtering come back as a checkpoint, beside a model without them."""
    kind, _, backbone = wanted.model.partition(":")
    if kind in temporal.KINDS:
        arguments = dict(wanted.model_args)
        divisor = arguments.pop("shift_div", 8) if kind == "tsm" else None
        built, checkpoints = _from_source(wanted.model_copy(update={"model": backbone, "model_args": arguments}))
        return temporal.over_time(built, kind, wanted.sampling.over(built.sampling).frames, divisor), checkpoints
    build, name = _source_of(wanted.model)
    if build is not factories.build:
        wanted = _with_class_count(wanted)
    empty = ModelRequest(name, False, wanted.num_classes, wanted.model_args)
    if wanted.checkpoint or not wanted.pretrained or build is cifar.build:
        return _built(build, empty), None
    if build is factories.build:
        return _built(build, replace(empty, pretrained=True)), None
    try:
        pretrained = _built(build, replace(empty, pretrained=True, num_classes=None))
    except ModelError as error:
        if not wanted.allow_random_weights:
            raise
        log.warning("%s Going on without pretrained weights.", error)
        return _built(build, empty), None
    if pretrained.weights is None or not (wanted.num_classes or wanted.ignore or wanted.rename):
        return _built(build, empty) if wanted.num_classes else pretrained, None
    tensors = {key: value for key, value in tensors_of(pretrained.module).items() if key not in pretrained.random}
    return _built(build, empty), [Checkpoint(pretrained.weights, "", tensors, dict.fromkeys(tensors, ""), {})]


def _with_class_count(wanted: ModelSettings) -> ModelSettings:
    """A number of classes among the model's arguments is `--num-classes`. A library would put in a random head."""
    arguments = dict(wanted.model_args)
    count = wanted.num_classes
    for key in ("num_classes", "num_labels"):
        if arguments.get(key):
            own = arguments.pop(key)
            count = count or own
    return wanted.model_copy(update={"model_args": arguments, "num_classes": count})


def _source_of(model: str) -> tuple[Callable[[ModelRequest], SourceModel], str]:
    refuse_a_path(model)
    scheme, colon, rest = model.partition(":")
    if not colon or scheme in timm_models.SCHEMES:
        return cifar.build if model in cifar.DEPTHS else timm_models.build, model
    if scheme == "hf":
        if not rest.startswith("timm/"):
            return hf_models.build, rest
        name = rest.removeprefix("timm/")
        return timm_models.build, name if timm_models.is_known(name) else f"hf-hub:{rest}"
    return (torchvision_models.build, rest) if scheme == "torchvision" else (factories.build, model)


def _built(build: Callable[[ModelRequest], SourceModel], request: ModelRequest) -> SourceModel:
    try:
        return build(request)
    except UnavailableError as error:
        raise UnavailableError(f"Cannot load {request.name}: {error}.") from error
    except DeploykitError:
        raise
    except Exception as error:
        where = offending_line(error) if build is factories.build else ""
        raise ModelError(f"Cannot load {request.name}{where}: {first_line(error)}.") from error


def _digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors_of(module).items()):
        if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
            digest.update(key.encode())
            digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()
