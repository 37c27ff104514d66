"""Where deploykit keeps things."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """Engines, downloads and the default bundle. Everything in it can be rebuilt."""
    return Path(os.environ.get("DEPLOYKIT_CACHE") or platformdirs.user_cache_dir("deploykit"))


def shipped(folder: str) -> Path:
    """`recipes` or `calib`: inside the package in a wheel, at the top of a checkout."""
    package = Path(__file__).parents[1]
    return package / "shipped" / folder if (package / "shipped").is_dir() else package.parent / folder
