"""Finds where in a checkpoint a model's weights lie, by matching its keys.

Nesting, a wrapper's prefix, EMA copies and a teacher beside its student all look alike once a checkpoint is flat:
each is a prefix under which the model's keys appear.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch

from deploykit.compiler.checkpoints.reading import Checkpoint
from deploykit.errors import ModelError, UsageError, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

Rule = tuple[re.Pattern[str], str]
"""A `--rename`: a pattern and its replacement."""
_WeightSets = dict[str, dict[str, str]]
"""For each prefix that holds a set of weights: the model's keys, with the checkpoint's key for each."""

# DataParallel, torch.compile and FSDP insert these, at any depth.
_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_EMA_WORDS = frozenset({"ema", "averaged", "swa", "shadow"})
_RIVAL_SHARE = 0.35  # an EMA copy may hold parameters only, which are 2 of a batch norm's 5 tensors


@dataclass(frozen=True)
class ChosenWeights:
    prefix: str
    keys: list[str]
    """The checkpoint's keys that belong to this set of weights, whether the model has them or not."""
    is_ema: bool


def unwrapped(key: str) -> str:
    """Removes the parts of a key that wrappers insert, such as `module.`."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def renamed(key: str, rules: Sequence[Rule], used: set[re.Pattern[str]] | None = None) -> str:
    """Applies the rules in turn, and adds the patterns that match to `used`."""
    for pattern, replacement in rules:
        key, count = pattern.subn(replacement, key)
        if count and used is not None:
            used.add(pattern)
    return key


def _is_ema(prefix: str, checkpoint: Checkpoint) -> bool:
    return bool(_EMA_WORDS & _words(prefix)) != _is_swapped(checkpoint)


def _is_swapped(checkpoint: Checkpoint) -> bool:
    """Detects mmengine, which saves the EMA weights as `state_dict` and the raw ones as `ema_state_dict`."""
    return "ema_state_dict.steps" in checkpoint.tensors and "meta" in checkpoint.dicts.get("", ())


def _words(prefix: str) -> set[str]:
    return set(re.split(r"[._-]", prefix.lower()))


def choose_weights(
    checkpoint: Checkpoint, model_keys: Collection[str], rules: Sequence[Rule], ema: bool, key: str | None
) -> ChosenWeights:
    """Picks the one set of weights to load, by its keys after the `rules`. `key` is the user's choice of a prefix.

    Raises:
        ModelError: No key of the checkpoint is one of the model's.
        UsageError: There are no weights under `key`, or several different sets fit equally well.
    """
    sets = _weight_sets(checkpoint, {unwrapped(name) for name in model_keys}, rules)
    if not sets:
        raise ModelError(_no_match(checkpoint, model_keys))
    prefixes = list(sets)
    if key:
        prefixes = [prefix for prefix in sets if prefix.startswith(key.rstrip(".") + ".")]
        if not prefixes:
            raise UsageError(f"{checkpoint.name} has this model's weights under {_listed(sets)}, not under {key!r}.")
    chosen = _fullest(_preferred(prefixes, checkpoint, ema), sets, checkpoint)
    _warn_of_choice(chosen, sets, checkpoint)
    return ChosenWeights(chosen, _keys_under(chosen, sets, checkpoint), _is_ema(chosen, checkpoint))


def _preferred(prefixes: list[str], checkpoint: Checkpoint, ema: bool) -> list[str]:
    """Narrows the prefixes by three preferences in turn, skipping any that would leave none."""
    prefixes = [prefix for prefix in prefixes if "teacher" not in _words(prefix)] or prefixes
    prefixes = [prefix for prefix in prefixes if "student" in _words(prefix)] or prefixes
    wants_ema = ema or _is_swapped(checkpoint)  # by default, what the trainer itself would load
    return [prefix for prefix in prefixes if _is_ema(prefix, checkpoint) == wants_ema] or prefixes


def _fullest(prefixes: list[str], sets: _WeightSets, checkpoint: Checkpoint) -> str:
    """Returns the prefix with the most weights, and refuses if another has nearly as many that differ."""
    most = max(len(sets[prefix]) for prefix in prefixes)
    chosen, *close = [prefix for prefix in prefixes if len(sets[prefix]) >= 0.9 * most]
    rivals = [prefix for prefix in close if not _same(checkpoint, sets[prefix], sets[chosen])]
    if rivals:
        raise UsageError(
            f"{checkpoint.name} holds several sets of weights for this model ({_listed([chosen, *rivals])}); "
            f"choose one with {flag('checkpoint_key')}."
        )
    return chosen


def _warn_of_choice(chosen: str, sets: _WeightSets, checkpoint: Checkpoint) -> None:
    others = [prefix for prefix in sets if prefix != chosen]
    if not others and "teacher" not in _words(chosen):
        return
    remedy = f"choose with {flag('ema', True)} or {flag('checkpoint_key')}"
    also = f" It also holds {_listed(others)}; {remedy}." if others else ""
    kind = "EMA" if _is_ema(chosen, checkpoint) else "raw"
    log.warning("Took the %s weights under %s of %s.%s", kind, _listed([chosen]), checkpoint.name, also)


def _keys_under(chosen: str, sets: _WeightSets, checkpoint: Checkpoint) -> list[str]:
    """Returns the keys under a prefix, without those of other dicts or of a set that is nested inside it."""
    nested = tuple(prefix for prefix in sets if prefix != chosen and prefix.startswith(chosen))
    containers = {checkpoint.containers[name] for name in sets[chosen].values()}
    beside = [name for name, container in checkpoint.containers.items() if container in containers]
    return [name for name in beside if name.startswith(chosen) and not name.startswith(nested)]


def _weight_sets(checkpoint: Checkpoint, wanted: set[str], rules: Sequence[Rule]) -> _WeightSets:
    """Finds the prefixes under which the model's keys appear, by cutting each key at each of its dots."""
    matches: dict[str, dict[str, str]] = defaultdict(dict)
    for name in checkpoint.tensors:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            target = unwrapped(renamed(name[start:], rules))
            if target in wanted:
                matches[name[:start]][target] = name
    most = max(map(len, matches.values()), default=0)
    sets: dict[str, dict[str, str]] = {}
    taken: set[str] = set()
    # `layer1.0.conv1.weight` also ends in a key of the model, so each tensor goes to its best prefix only.
    for prefix in sorted(matches, key=lambda prefix: (-len(matches[prefix]), -len(prefix))):
        if len(matches[prefix]) >= _RIVAL_SHARE * most and taken.isdisjoint(matches[prefix].values()):
            sets[prefix] = matches[prefix]
            taken.update(matches[prefix].values())
    return sets


def _same(checkpoint: Checkpoint, first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    tensors = checkpoint.tensors
    return first.keys() == second.keys() and all(torch.equal(tensors[first[k]], tensors[second[k]]) for k in first)


def _listed(prefixes: Collection[str]) -> str:
    return join_first(repr(prefix.rstrip(".")) if prefix else "the top level" for prefix in prefixes)


def _no_match(checkpoint: Checkpoint, model_keys: Collection[str]) -> str:
    theirs = next(iter(checkpoint.tensors))
    bare = unwrapped(theirs.removeprefix(checkpoint.containers[theirs]))
    longer = next((key for key in model_keys if key.endswith(f".{bare}")), None)
    remedy = f"check the model, or use {flag('rename', like='OLD=NEW')}"
    if longer:
        remedy = "try " + flag("rename", f"^={longer.removesuffix(bare)}")
    ours = next(iter(model_keys), "none")
    return f"No key of {checkpoint.name} (such as {theirs}) is one of the model's (such as {ours}); {remedy}."
