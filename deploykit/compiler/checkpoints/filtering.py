"""Loads checkpoints into a model through the recipe's filters, and accounts for every tensor on both sides."""

import inspect
import logging
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from deploykit.common.bundle.origin import WeightSource
from deploykit.common.config.sections import WeightSettings
from deploykit.compiler.checkpoints.conversion import State, folded, has_shape_of, in_current_layout, saved_forms
from deploykit.compiler.checkpoints.matching import ChosenWeights, Rule, choose_weights, renamed, unwrapped
from deploykit.compiler.checkpoints.reading import Checkpoint
from deploykit.errors import ModelError, UsageError, first_line, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_BOOKKEEPING = ("num_batches_tracked", "total_ops", "total_params")  # no part of what a model computes


@dataclass
class LoadReport:
    reports: list[WeightSource] = field(default_factory=list)
    unloaded: list[str] = field(default_factory=list)
    """The model's tensors that no checkpoint filled."""
    hint: str = ""
    """The likeliest fix for the unloaded tensors, as a clause."""


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors that a model needs from a checkpoint."""
    state = module.state_dict()
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and not key.endswith(_BOOKKEEPING)}


def load_checkpoints(
    module: nn.Module, checkpoints: Iterable[Checkpoint], settings: WeightSettings, aliases: Mapping[str, str]
) -> LoadReport:
    """Loads each checkpoint into `module` in turn, so that later ones overwrite earlier ones.

    `aliases` maps other names for the model's keys to the keys that they stand for.
    """
    loading = _Loading(module, settings, aliases)
    for checkpoint in checkpoints:
        loading.load(checkpoint)
    return loading.finish()


def _compiled(pattern: str, setting: str, replacement: str = "") -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        compiled.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise UsageError(f"{flag(setting)} {pattern!r} is not a valid regular expression ({error}).") from error
    return compiled


class _Loading:
    """Remembers, from one checkpoint to the next, which tensors are filled and which patterns have matched."""

    def __init__(self, module: nn.Module, settings: WeightSettings, aliases: Mapping[str, str]) -> None:
        self.module = module
        self.settings = settings
        self.wanted = tensors_of(module)
        self.by_unwrapped = {unwrapped(key): key for key in self.wanted}
        self.by_unwrapped |= {unwrapped(alias): key for alias, key in aliases.items() if key in self.wanted}
        # The model computes these buffers itself, so a checkpoint's copy of one is not unexpected.
        self.derived = {unwrapped(name) for name, _ in module.named_buffers()} - set(self.by_unwrapped)
        self.ignores = [_compiled(pattern, "ignore") for pattern in settings.ignore]
        self.rules: list[Rule] = [(_compiled(old, "rename", new), new) for old, new in settings.rename]
        self.used: set[re.Pattern[str]] = set()
        self.filled: set[str] = set()
        self.took_ema = False
        self.outcome = LoadReport()

    def load(self, checkpoint: Checkpoint) -> None:
        if not self.rules:  # a user's rules are written for the keys as they are in the file
            checkpoint = in_current_layout(checkpoint, self.module, self.wanted)
        # Of a tensor that is saved in parts, the last part stands for the whole.
        known_keys = [*self.by_unwrapped, *(parts[-1] for key in self.by_unwrapped for parts in saved_forms(key))]
        choice = choose_weights(checkpoint, known_keys, self.rules, self.settings.ema, self.settings.checkpoint_key)
        self.took_ema |= choice.is_ema
        state, moved, ignored = self._filtered(checkpoint, choice)
        state = folded(state, self.wanted, self.module)

        # PyTorch would cast integers to floats without a word. They are codes that need their scale.
        misfits = {key for key, tensor in state.items() if key in self.wanted and _is_coded(tensor, self.wanted[key])}
        extra_state, versions = _beside_tensors(checkpoint, choice)
        if not versions and state.keys() <= self.wanted.keys():
            versions = getattr(self.module.state_dict(), "_metadata", {})
        given = {key: tensor for key, tensor in state.items() if key not in misfits}
        missing, unexpected, refused = self._apply(given | extra_state, versions, checkpoint.name)
        misfits |= refused

        self.wanted = tensors_of(self.module)  # a hook may have replaced them
        loaded = [key for key in self.wanted if key not in missing and key not in misfits]
        self._refuse_nan(loaded, checkpoint.name)
        self.filled.update(loaded)
        accounted = {*loaded, *ignored, *misfits}
        report = WeightSource(
            source=checkpoint.name,
            sha256=checkpoint.sha256 or None,
            prefix=choice.prefix,
            loaded=tuple(loaded),
            renamed=moved,
            ignored=tuple(ignored),
            mismatched={key: _misfit(state[key], self.wanted[key]) for key in state if key in misfits},
            missing=tuple(key for key in self.wanted if key not in accounted),
            unexpected=tuple(key for key in state if key in unexpected and unwrapped(key) not in self.derived),
        )
        self.outcome.reports.append(report)
        log.info("%s", report)
        self.outcome.hint = self._count_hint(report, state) or self.outcome.hint or self._rename_hint(report, state)
        self._refuse_misfits(report)

    def _filtered(self, checkpoint: Checkpoint, choice: ChosenWeights) -> tuple[State, dict[str, str], list[str]]:
        """Returns the tensors under the model's keys where it has them, the renamed keys, and the ignored keys."""
        state: State = {}
        origins: dict[str, str] = {}
        moved: dict[str, str] = {}
        ignored: list[str] = []
        for stored in choice.keys:
            if stored.endswith(_BOOKKEEPING):
                continue
            old = stored.removeprefix(choice.prefix)
            new = renamed(old, self.rules, self.used)
            key = new if new in self.wanted else self.by_unwrapped.get(unwrapped(new), new)
            if new != old:
                moved[old] = new
            if matching := {pattern for pattern in self.ignores if any(map(pattern.search, (stored, old, key)))}:
                self.used |= matching
                ignored.append(key)
            elif key in state and key in self.wanted:
                raise UsageError(
                    f"Both {origins[key]} and {old} of {checkpoint.name} would become {key}; {flag('ignore')} one."
                )
            else:
                state[key], origins[key] = checkpoint.tensors[stored], old
        return state, moved, ignored

    def _apply(self, state: State, versions: dict[str, Any], source: str) -> tuple[set[str], set[str], set[str]]:
        """Loads `state` by the module's own `load_state_dict`, so that its hooks and overrides take part.

        Returns:
            The missing keys, the unexpected ones, and those that were left out because the module refuses their shape.
        """
        module, mismatched = self.module, set[str]()
        while True:
            given: Any = OrderedDict((key, value) for key, value in state.items() if key not in mismatched)
            given._metadata = versions  # by which a module knows an older form of itself
            try:  # an override may lack `strict`, or return nothing
                takes_strict = len(inspect.signature(module.load_state_dict).parameters) > 1
                result = module.load_state_dict(given, strict=False) if takes_strict else None
                missing, unexpected = result or nn.Module.load_state_dict(module, given, strict=False)
                return set(missing), set(unexpected), mismatched
            except Exception as error:
                # Only the module knows whether it can take another shape, and it tells only in this way.
                refused = set(re.findall(r"size mismatch for (\S+):", str(error))) & given.keys()
                if not refused:
                    raise ModelError(f"{source} does not load into the model: {first_line(error)}.") from error
                mismatched |= refused

    def finish(self) -> LoadReport:
        for pattern in sorted(each.pattern for each in {*self.ignores, *dict(self.rules)} - self.used):
            log.warning("The pattern %r matches no key.", pattern)
        if self.settings.ema and not self.took_ema:
            raise UsageError(
                f"{flag('ema', True)} was given, but no checkpoint holds EMA weights; see `deploykit inspect FILE`."
            )
        filled = {_identity(key, self.wanted[key]) for key in self.filled if key in self.wanted}
        self.outcome.unloaded = [key for key, tensor in self.wanted.items() if _identity(key, tensor) not in filled]
        return self.outcome

    def _refuse_nan(self, keys: Iterable[str], source: str) -> None:
        for key in keys:
            if self.wanted[key].is_floating_point() and bool(torch.isnan(self.wanted[key]).any()):
                raise ModelError(f"{key} of {source} holds NaN, so its training diverged; use an earlier checkpoint.")

    def _count_hint(self, report: WeightSource, state: State) -> str:
        """Suggests a number of classes if the last layer differs only in the number of its outputs."""
        head = list(self.wanted)[-1].rpartition(".")[0]
        for key in reversed(report.mismatched):
            shape = state[key].shape
            if key.rpartition(".")[0] == head and shape and shape[1:] == self.wanted[key].shape[1:]:
                return f"the checkpoint has {shape[0]} classes, so pass {flag('num_classes', shape[0])}"
        return ""

    def _rename_hint(self, report: WeightSource, state: State) -> str:
        """Suggests a rule if an unexpected tensor would fit in place of a missing one."""
        for missing, stray in product(report.missing, report.unexpected):
            new_owner, _, name = missing.rpartition(".")
            old_owner, _, stray_name = stray.rpartition(".")
            if stray_name == name and old_owner and new_owner and not _misfit(state[stray], self.wanted[missing]):
                return "try " + flag("rename", f"^{re.escape(old_owner)}\\.={new_owner}.")
        return ""

    def _refuse_misfits(self, report: WeightSource) -> None:
        if report.mismatched and not self.settings.drop_mismatched:
            key, misfit = next(iter(report.mismatched.items()))
            remedy = self.outcome.hint or "check that this is the model that was trained"
            raise ModelError(f"{report.source} does not fit the model: {key} is {misfit}; {remedy}.")
        # A ResNet-34 holds every tensor of a ResNet-18, and loading those would give a ResNet-18 that looks whole.
        parts = {key.partition(".")[0] for key in self.by_unwrapped if "." in key}
        inside = [key for key in report.unexpected if unwrapped(key).partition(".")[0] in parts]
        if inside:
            remedy = self.outcome.hint or f"check the model's name and arguments, or drop them with {flag('ignore')}"
            raise ModelError(f"{report.source} has weights that the model lacks ({join_first(inside, 3)}); {remedy}.")


def _beside_tensors(checkpoint: Checkpoint, choice: ChosenWeights) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns what else a state dict gives to `load_state_dict`: modules' extra state, and their versions."""
    container = checkpoint.containers[choice.keys[0]]
    state_dict = checkpoint.dicts.get(container, {})
    prefix = choice.prefix.removeprefix(container)
    extra_keys = [key for key in state_dict if str(key).startswith(prefix) and str(key).endswith("_extra_state")]
    extra_state = {key.removeprefix(prefix): state_dict[key] for key in extra_keys}
    versions = {}
    for path, version in getattr(state_dict, "_metadata", {}).items():
        if f"{path}.".startswith(prefix):
            versions[f"{path}.".removeprefix(prefix).rstrip(".")] = version
    return extra_state, versions


def _identity(key: str, tensor: Tensor) -> object:
    """Returns a value that is the same for tied weights, which are saved once."""
    return key if nn.parameter.is_lazy(tensor) else tensor.data_ptr()


def _is_coded(tensor: Tensor, wanted: Tensor) -> bool:
    return wanted.is_floating_point() and not tensor.is_floating_point()


def _misfit(tensor: Tensor, wanted: Tensor) -> str:
    """Says how `tensor` differs from `wanted`, or returns "" if it fits."""
    if not has_shape_of(tensor, wanted):
        return f"{_size(tensor.shape)} in the file and {_size(wanted.shape)} in the model"
    if _is_coded(tensor, wanted):
        return f"{tensor.dtype} in the file and {wanted.dtype} in the model"
    return ""


def _size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"
