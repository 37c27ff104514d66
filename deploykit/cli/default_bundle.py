"""The bundle that `predict` builds for itself when it finds none."""

import logging
import os
from pathlib import Path

from deploykit.cli.options import bundle_path
from deploykit.errors import BundleError

log = logging.getLogger(__name__)


def bundle_or_default(option: Path | None) -> Path:
    """Returns the bundle that is named or lies here. Else it is the default one, which is built once into the cache."""
    if option or os.environ.get("DEPLOYKIT_BUNDLE") or bundle_path(None).exists():
        return bundle_path(option)
    from filelock import FileLock

    from deploykit.common.host.locations import cache_dir
    from deploykit.version import __version__

    path = cache_dir() / "bundles" / f"default-{__version__}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        with FileLock(f"{path}.lock"):
            if not path.exists():  # another process may have built it while this one waited
                _build(path)
    return path


def _build(path: Path) -> None:
    log.info("There is no bundle here, so the default model is built once into %s.", path)
    try:
        from deploykit.api.export import export
    except ImportError as error:
        raise BundleError(f"Building needs {error.name}, which is not installed; give -b BUNDLE.") from error
    export(recipe="resnet50-int8", out=path)
