"""Where deploykit keeps things."""

import hashlib
import os
from pathlib import Path

import platformdirs

from deploykit.common.host.scratch import write_atomically


def cache_dir() -> Path:
    """Returns the folder for engines, downloads and the default bundle. Everything in it can be rebuilt."""
    return Path(os.environ.get("DEPLOYKIT_CACHE") or platformdirs.user_cache_dir("deploykit"))


def record_path(folder: str, *key: object) -> Path:
    """Returns the path of a small record in the cache. `key` is everything that the record depends on."""
    return cache_dir() / folder / f"{hashlib.sha256(repr(list(key)).encode()).hexdigest()[:32]}.json"


def store_record(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode())


def shipped(folder: str) -> Path:
    """Finds the folder `recipes` or `calib`, which is inside the package in a wheel and at the top of a checkout."""
    package = Path(__file__).parents[2]
    if (package / "shipped").is_dir():
        return package / "shipped" / folder
    return package.parent / folder
