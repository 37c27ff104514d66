"""The cache of downloaded and unpacked checkpoints, which the processes of a host share."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from deploykit.common.host.locations import cache_dir


def cache_entry(key: str) -> Path:
    return cache_dir() / "downloads" / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]


def fill_once(entry: Path, write: Callable[[Path], None], is_sound: Callable[[Path], bool] = Path.exists) -> Path:
    """Has one process of this host `write` an entry of the cache, while the others wait. It appears only whole."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    unfinished = entry.with_suffix(".partial")
    with FileLock(entry.with_suffix(".lock")):
        if is_sound(entry):
            return entry
        try:
            write(unfinished)
            return unfinished.replace(entry)
        finally:
            unfinished.unlink(missing_ok=True)
