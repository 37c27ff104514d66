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

from deploykit.checkpoints.reading import Checkpoint
from deploykit.errors import ModelError, UsageError, some

log = logging.getLogger(__name__)

Rule = tuple[re.Pattern[str], str]

# DataParallel, torch.compile and FSDP insert these, at any depth.
_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_EMA_WORDS = frozenset({"ema", "averaged", "swa", "shadow"})
_RIVAL_SHARE = 0.35  # an EMA copy may hold parameters only, which are 2 of a batch norm's 5 tensors


@dataclass(frozen=True)
class Choice:
    prefix: str
    keys: list[str]
    """The checkpoint's keys that belong to this set of weights, whether the model has them or not."""
    is_ema: bool


def unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def renamed(key: str, rules: Sequence[Rule]) -> str:
    for pattern, replacement in rules:
        key = pattern.sub(replacement, key)
    return key


def _is_ema(prefix: str, checkpoint: Checkpoint) -> bool:
    return bool(_EMA_WORDS & _words(prefix)) != _is_swapped(checkpoint)


def _is_swapped(checkpoint: Checkpoint) -> bool:
    """mmengine saves the EMA weights as `state_dict`, to be deployed, and the raw ones as `ema_state_dict`."""
    return "ema_state_dict.steps" in checkpoint.tensors and "meta" in checkpoint.dicts.get("", ())


def _words(prefix: str) -> set[str]:
    return set(re.split(r"[._-]", prefix.lower()))


def choose_weights(
    checkpoint: Checkpoint, model_keys: Collection[str], rules: Sequence[Rule], ema: bool, key: str | None
) -> Choice:
    """`key` is the user's own choice: the start of the prefix."""
    sets = _weight_sets(checkpoint, {unwrapped(name) for name in model_keys}, rules)
    if not sets:
        raise ModelError(_no_match(checkpoint, model_keys))
    fitting = list(sets)
    if key:
        fitting = [prefix for prefix in sets if prefix.startswith(key.rstrip(".") + ".")]
        if not fitting:
            raise UsageError(f"{checkpoint.name} has this model's weights under {_listed(sets)}, not under {key!r}.")
    fitting = [prefix for prefix in fitting if "teacher" not in _words(prefix)] or fitting
    fitting = [prefix for prefix in fitting if "student" in _words(prefix)] or fitting
    wants_ema = ema or _is_swapped(checkpoint)  # by default, what the trainer itself would load
    fitting = [prefix for prefix in fitting if _is_ema(prefix, checkpoint) == wants_ema] or fitting
    most = max(len(sets[prefix]) for prefix in fitting)
    chosen, *rivals = [prefix for prefix in fitting if len(sets[prefix]) >= 0.9 * most]
    if rivals := [prefix for prefix in rivals if not _same(checkpoint, sets[prefix], sets[chosen])]:
        raise UsageError(
            f"{checkpoint.name} holds several sets of weights for this model ({_listed([chosen, *rivals])}); "
            "choose one with --checkpoint-key."
        )
    others = [prefix for prefix in sets if prefix != chosen]
    if others or "teacher" in _words(chosen):
        also = f" It also holds {_listed(others)}; choose with --ema or --checkpoint-key." if others else ""
        kind = "EMA" if _is_ema(chosen, checkpoint) else "raw"
        log.warning("Took the %s weights under %s of %s.%s", kind, _listed([chosen]), checkpoint.name, also)

    inner = tuple(prefix for prefix in others if prefix.startswith(chosen))
    holders = {checkpoint.containers[name] for name in sets[chosen].values()}
    own = [name for name in checkpoint.tensors if name.startswith(chosen) and checkpoint.containers[name] in holders]
    return Choice(chosen, [name for name in own if not name.startswith(inner)], _is_ema(chosen, checkpoint))


def _weight_sets(checkpoint: Checkpoint, wanted: set[str], rules: Sequence[Rule]) -> dict[str, dict[str, str]]:
    """For each prefix that holds a set of the model's weights: the model's keys, with the checkpoint's for each."""
    matches: dict[str, dict[str, str]] = defaultdict(dict)
    for name in checkpoint.tensors:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            if (target := unwrapped(renamed(name[start:], rules))) in wanted:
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
    return some(repr(prefix.rstrip(".")) if prefix else "the top level" for prefix in prefixes)


def _no_match(checkpoint: Checkpoint, model_keys: Collection[str]) -> str:
    theirs = next(iter(checkpoint.tensors))
    bare = unwrapped(theirs.removeprefix(checkpoint.containers[theirs]))
    longer = next((key for key in model_keys if key.endswith(f".{bare}")), None)
    remedy = f"try --rename '^={longer.removesuffix(bare)}'" if longer else "check the model, or use --rename OLD=NEW"
    ours = next(iter(model_keys), "none")
    return f"No key of {checkpoint.name} (such as {theirs}) is one of the model's (such as {ours}); {remedy}."
