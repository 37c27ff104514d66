"""Subsets and folds. They are stratified, except where an input has no one class to go by."""

import re
import warnings
from pathlib import Path

import numpy as np

from deploykit.common.datasets.dataset import Dataset
from deploykit.errors import UsageError, first_line


def _strata(data: Dataset, purpose: str) -> list[int] | None:
    """Returns each input's class, or None for another kind of label. Raises UsageError if there are no labels."""
    if data.all_labels is None:
        raise UsageError(f"{data.path} has no labels, which {purpose} needs.")
    return data.labels if data.kind.is_one_class else None


def stratified_subset(data: Dataset, size: int, seed: int) -> Dataset:
    """Draws `size` inputs, keeping each class's fraction of the data."""
    from sklearn.model_selection import train_test_split

    if size == len(data):
        return data
    strata = _strata(data, "train.subset")
    try:
        chosen, _ = train_test_split(np.arange(len(data)), train_size=size, stratify=strata, random_state=seed)
    except ValueError as error:
        raise UsageError(
            f"Cannot take {size} of the {len(data)} inputs of {data.path}: {first_line(error)}."
        ) from error
    return data.subset(sorted(chosen.tolist()))


def fold_of(data: Dataset, folds: int, fold: int, groups: str | None) -> tuple[Dataset, Dataset]:
    """Cuts `data` into stratified folds, and returns the others together and the one numbered `fold`, from 0.

    It does not shuffle, so shuffle the data first. Files with the same match of `groups` stay in the same fold.
    """
    from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

    strata = _strata(data, "train.folds")
    if groups is None:
        names = None
        splitter = KFold(folds) if strata is None else StratifiedKFold(folds)
    else:
        names = _groups(data, groups)
        splitter = GroupKFold(folds) if strata is None else StratifiedGroupKFold(folds)
    try:
        with warnings.catch_warnings(action="ignore"):  # a class with fewer members than folds is no fault
            rest, own = list(splitter.split(np.arange(len(data)), strata, names))[fold]
    except ValueError as error:
        raise UsageError(f"Cannot cut {data.path} into {folds} folds: {first_line(error)}.") from error
    if not len(own) or not len(rest):
        raise UsageError(f"{data.path} has too few groups for {folds} folds.")
    return data.subset(rest.tolist()), data.subset(own.tolist())


def of_class(data: Dataset, index: int) -> Dataset:
    """Keeps only the inputs of one class, or those that have it among their tags."""
    if (labels := data.labels) is None:
        raise UsageError(f"{data.path} has no labels, which train.only_class needs.")
    chosen = data.subset(position for position, label in enumerate(labels) if data.kind.has_class(label, index))
    if not len(chosen):
        raise UsageError(f"A split of {data.path} holds no input of class {index}.")
    return chosen


def _groups(data: Dataset, pattern: str) -> list[str]:
    """Names each input's group by what `pattern` captures in its path, or else by the whole match."""
    root = data.path if data.path.is_dir() else data.path.parent
    names = []
    for source in data:
        if not isinstance(source, Path):
            raise UsageError(f"train.groups matches paths, and {data.path} holds arrays.")
        name = (source.relative_to(root) if source.is_relative_to(root) else source).as_posix()
        match = re.search(pattern, name)
        if not match:
            raise UsageError(f"train.groups: {pattern!r} does not match {name}.")
        names.append(match[match.lastindex or 0])
    return names
