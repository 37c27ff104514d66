"""From a model's settings to a model in evaluation mode whose every weight is accounted for."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deploykit.common.bundle.origin import Origin, WeightSource
from deploykit.common.config.sections import ModelSettings
from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import ClipAxes
from deploykit.common.core.outputs import Score
from deploykit.common.core.sampling import Sampling
from deploykit.common.host.textfiles import as_text
from deploykit.compiler.checkpoints.filtering import LoadReport, load_checkpoints, tensors_of
from deploykit.compiler.checkpoints.reading import Checkpoint, read_checkpoint
from deploykit.compiler.sources import factories, temporal
from deploykit.compiler.sources.adapters import adapted
from deploykit.compiler.sources.building import build_model, source_of
from deploykit.compiler.sources.headless import has_no_head
from deploykit.compiler.sources.inner_transform import InnerTransform
from deploykit.compiler.sources.originals import Original, copy_of
from deploykit.compiler.sources.source import KnownDetector, SourceModel, Transform
from deploykit.errors import ModelError, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    """A float32 module on the CPU, with the origin of its weights and what is known of its input and classes."""

    module: nn.Module
    origin: Origin
    settings: dict[str, Any]
    classes: Classes | None
    score: Score
    clip_axes: ClipAxes | None
    sampling: Sampling
    transform: Transform | None
    is_headless: bool
    detector: KnownDetector | None = None
    original: Original | None = None
    inner_transform: InnerTransform | None = None
    own_labels: bool = False
    """Whether `classes` came with the loaded weights, and not only with the architecture."""

    def with_settings(self, settings: dict[str, Any], classes: Classes) -> "LoadedModel":
        return replace(self, settings=settings, classes=classes, own_labels=True, transform=None)


def load_model(wanted: ModelSettings, given: nn.Module | None = None) -> LoadedModel:
    """Builds a model, loads its weights and puts it in evaluation mode.

    Args:
        wanted: Names the model and its checkpoints, and says how to filter them.
        given: A module to use in place of the named one. It is copied, so that the caller's stays as it was.

    Raises:
        UsageError: The name or the arguments are wrong.
        ModelError: The model cannot be built, or tensors would stay random and `wanted` does not allow that.
    """
    checkpoints: Iterable[Checkpoint] | None = None
    if given is None:
        name = as_text(Path(wanted.model).name) if ".py:" in wanted.model else as_text(wanted.model)
        built, checkpoints = build_model(wanted)
    else:
        name = type(bare_module(given)).__name__
        built = factories.described(_copy_of(bare_module(given)), None if wanted.checkpoint else "a module")
    built = replace(built, module=bare_module(built.module).cpu().float())

    with factories.importable(backbone_of(wanted.model)):  # a whole pickled model names its class
        if wanted.checkpoint:
            checkpoints = _checkpoints_for(built, wanted)
        if checkpoints is None:
            outcome = _as_built(built, wanted)
        else:
            outcome = load_checkpoints(built.module, checkpoints, wanted, built.saved_names)
    built.module.eval()  # only now, since some modules fold their weights as they leave training
    built = adapted(built)
    module = built.module.eval()
    if built.original:  # a part that the adapter leaves out needs no weights
        needed = tensors_of(module)
        outcome.unloaded = [key for key in outcome.unloaded if key in needed]
    if outcome.unloaded and not wanted.allow_random_weights:
        remedy = outcome.hint or f"give a {flag('checkpoint')} that holds them"
        raise ModelError(
            f"{len(outcome.unloaded)} tensors of {name} would stay random ({join_first(outcome.unloaded, 3)}); "
            f"{remedy}. To export them as they are, pass {flag('allow_random_weights', True)}."
        )
    if outcome.unloaded:
        log.warning("%d tensors are random: %s.", len(outcome.unloaded), join_first(outcome.unloaded))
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
        is_headless=built.is_headless or has_no_head(module),
        detector=built.detector,
        original=built.original,
        inner_transform=built.inner_transform,
    )


def backbone_of(model: str) -> str:
    """Returns a model's name without a leading `tsn:` or `tsm:`."""
    kind, _, rest = model.partition(":")
    return rest if kind in temporal.KINDS else model


def is_factory(model: str) -> bool:
    """Whether loading this model runs the user's own code."""
    backbone = backbone_of(model)
    if backbone != model:
        return is_factory(backbone)
    build, _ = source_of(model)
    return build is factories.build


def bare_module(module: nn.Module) -> nn.Module:
    """Returns the model inside DataParallel, DDP or torch.compile."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return bare_module(module.module)
    if hasattr(module, "_orig_mod"):
        return bare_module(module.get_submodule("_orig_mod"))
    return module


def _copy_of(module: nn.Module) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError(
            "This is a TorchScript program, which cannot be captured; give the nn.Module that it came from."
        )
    return copy_of(module)


def _checkpoints_for(built: SourceModel, wanted: ModelSettings) -> Iterable[Checkpoint]:
    """Reads each checkpoint when it is needed, except the first if that decides the model's architecture."""
    checkpoints = (read_checkpoint(address, wanted.allow_pickle) for address in wanted.checkpoint)
    if built.take_form_of is None:
        return checkpoints
    first = next(checkpoints)
    built.take_form_of(first)
    return chain([first], checkpoints)


def _as_built(built: SourceModel, wanted: ModelSettings) -> LoadReport:
    """Reports on a model that gets no checkpoint, and so keeps the weights that its source gave it."""
    if wanted.ignore or wanted.rename or wanted.ema or wanted.checkpoint_key:
        log.warning(
            f"There is no checkpoint, so {flag('ignore')}, {flag('rename')}, {flag('ema', True)} and "
            f"{flag('checkpoint_key')} do nothing."
        )
    keys = list(tensors_of(built.module))
    if built.weights is None:
        return LoadReport(unloaded=keys)
    return LoadReport([WeightSource(source=built.weights)], [key for key in keys if key in built.random])


def _digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors_of(module).items()):
        if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
            digest.update(key.encode())
            digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()
