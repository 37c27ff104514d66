"""From a model's settings to a model in evaluation mode whose every weight is accounted for."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from deploykit.common.bundle.origin import Origin, WeightSource
from deploykit.common.config.sections import ModelSettings
from deploykit.common.host.textfiles import as_text
from deploykit.compiler.checkpoints.filtering import LoadReport, load_checkpoints, tensors_of
from deploykit.compiler.checkpoints.reading import Checkpoint, read_checkpoint
from deploykit.compiler.sources import factories, temporal, ultralytics
from deploykit.compiler.sources.adapters import adapted
from deploykit.compiler.sources.building import build_model, source_of
from deploykit.compiler.sources.graph_files import source as graph_files
from deploykit.compiler.sources.originals import copy_of
from deploykit.compiler.sources.source import SourceModel
from deploykit.errors import ModelError, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_NAMES_OF_A_HEAD = ("fc", "classifier", "head", "heads", "linear")


@dataclass(frozen=True, kw_only=True)
class LoadedModel(SourceModel):
    """A float32 module on the CPU, with the origin of its weights. The user's settings override its source's."""

    origin: Origin
    own_labels: bool = False
    """Whether `classes` came with the loaded weights, and not only with the architecture."""


def load_model(wanted: ModelSettings, given: nn.Module | None = None) -> LoadedModel:
    """Builds a model, loads its weights and puts it in evaluation mode.

    A `given` module takes the place of the named one. It is copied, so that the caller's stays as it was.
    Raises ModelError if tensors would stay random and `wanted` does not allow that.
    """
    checkpoints: Iterable[Checkpoint] | None = None
    if given is None:
        name = as_text(Path(wanted.model).name) if _is_in_a_file(wanted.model) else as_text(wanted.model)
        built, checkpoints = build_model(wanted)
    else:
        given = bare_module(given)
        if isinstance(given, torch.jit.ScriptModule):
            raise ModelError("A TorchScript program cannot be captured in memory; give the file that it was saved to.")
        name = type(given).__name__
        built = factories.described(copy_of(given), None if wanted.checkpoint else "a module")
    built = ultralytics.with_attributes(replace(built, module=bare_module(built.module).cpu().float()))

    with factories.importable(temporal.backbone_of(wanted.model)):  # a whole pickled model names its class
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
    built = replace(
        built,
        score=wanted.score or built.score,
        threshold=built.threshold if wanted.threshold is None else wanted.threshold,
        clip_axes=wanted.clip_axes or built.clip_axes,
        sampling=wanted.sampling.over(built.sampling),
        is_headless=built.is_headless or _has_no_head(module),
    )
    weights, random = tuple(outcome.reports), tuple(outcome.unloaded)
    origin = Origin(
        name=name, weights=weights, weights_sha256=_digest(module), random_weights=random, licence=built.licence
    )
    return LoadedModel(**vars(built), origin=origin)


def _is_in_a_file(model: str) -> bool:
    return ".py:" in model or source_of(model)[0] is graph_files.build


def is_factory(model: str) -> bool:
    """Tells whether loading this model runs the user's own code."""
    return source_of(temporal.backbone_of(model))[0] is factories.build


def bare_module(module: nn.Module) -> nn.Module:
    """Returns the model inside DataParallel, DDP, torch.compile or the `YOLO` of Ultralytics."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return bare_module(module.module)
    if hasattr(module, "_orig_mod"):
        return bare_module(module.get_submodule("_orig_mod"))
    if ultralytics.is_from_ultralytics(module) and hasattr(module, "predictor"):  # its `train()` starts a training run
        return module.get_submodule("model")
    return module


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
    for name in ("ignore", "rename", "ema", "checkpoint_key"):
        if getattr(wanted, name):
            log.warning("There is no checkpoint, so %s does nothing.", flag(name))
    keys = list(tensors_of(built.module))
    if built.weights is None:
        return LoadReport(unloaded=keys)
    return LoadReport([WeightSource(source=built.weights)], [key for key in keys if key in built.random])


def _has_no_head(module: nn.Module) -> bool:
    """Tells whether it is one of timm's with `num_classes=0`, or its head was replaced by `nn.Identity`."""
    if getattr(module, "num_classes", None) == 0:
        return True
    children = list(module.named_children())
    if not children:
        return False
    name, last = children[-1]
    return name in _NAMES_OF_A_HEAD and isinstance(last, nn.Identity)


def _digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors_of(module).items()):
        if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
            digest.update(key.encode())
            digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()
