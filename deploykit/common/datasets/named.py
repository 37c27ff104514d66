"""Opens public datasets by name, through torchvision: `cifar10:train`, `svhn:test`, `imagenet:val`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from filelock import FileLock

from deploykit.common.host.libraries import import_library
from deploykit.common.host.locations import cache_dir
from deploykit.errors import DeploykitError, UsageError, first_line

_SPLITS = {
    "cifar10": ("train", "test"),
    "cifar100": ("train", "test"),
    "svhn": ("train", "test", "extra"),
    "imagenet": ("train", "val"),
}


def is_named(data: Path) -> bool:
    """Tells whether `data` names a public dataset. A file or folder of that name comes first."""
    return str(data).partition(":")[0] in _SPLITS and not data.exists()


def open_named(data: Path) -> tuple[Any, list[int], list[str]]:
    """Returns the images or their paths, their labels, and the name of each label. Downloads all but ImageNet."""
    name, _, split = str(data).partition(":")
    if split not in _SPLITS[name]:
        choices = " or ".join(f"{name}:{known}" for known in _SPLITS[name])
        raise UsageError(f"There is no data at {data}; by name it is {choices}.")
    datasets = import_library("torchvision.datasets", "pip install torchvision")
    root = Path(os.environ.get("DEPLOYKIT_DATASETS") or cache_dir() / "datasets") / name
    cache_dir().mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(cache_dir() / f"{name}.lock"), redirect_stdout(sys.stderr):
            if name == "imagenet":
                found = datasets.ImageNet(root, split)
                return [Path(path) for path, _ in found.samples], found.targets, found.wnids
            if name == "svhn":
                found = datasets.SVHN(root, split, download=True)
                return found.data.transpose(0, 2, 3, 1), found.labels.tolist(), [str(digit) for digit in range(10)]
            found = getattr(datasets, name.upper())(root, train=split == "train", download=True)
            return found.data, found.targets, found.classes
    except (OSError, RuntimeError) as error:
        raise DeploykitError(
            f"Cannot get {data} ({first_line(error)}); put its files in {root}, or set DEPLOYKIT_DATASETS."
        ) from error
