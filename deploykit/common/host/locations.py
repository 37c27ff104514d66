"""Where deploykit keeps things."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """Returns the folder for engines, downloads and the default bundle. Everything in it can be rebuilt."""
    return Path(os.environ.get("DEPLOYKIT_CACHE") or platformdirs.user_cache_dir("deploykit"))


def shipped(folder: str) -> Path:
    """Finds the folder `recipes` or `calib`, which is inside the package in a wheel and at the top of a checkout."""
    package = Path(__file__).parents[2]
    if (package / "shipped").is_dir():
        return package / "shipped" / folder
    return package.parent / folder
