"""The bundle that `predict` builds for itself when it finds none."""

import logging
from pathlib import Path

from deploykit.errors import BundleError

log = logging.getLogger(__name__)


def default_bundle() -> Path:
    """Returns the folder of the default bundle in the cache, and builds it first if it is not there."""
    from filelock import FileLock

    from deploykit.common.bundle.reader import Bundle
    from deploykit.common.host.locations import cache_dir
    from deploykit.version import __version__

    path = cache_dir() / "bundles" / f"default-{__version__}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        with FileLock(f"{path}.lock"):
            if not path.exists():  # another process may have built it while this one waited
                _build(path)
    return Bundle.open(path).folder


def _build(path: Path) -> None:
    log.info("There is no bundle here, so the default model is built once into %s.", path)
    try:
        from deploykit.api.export import export
    except ImportError as error:
        raise BundleError(f"Building needs {error.name}, which is not installed; give -b BUNDLE.") from error
    export(recipe="resnet50-int8", out=path)
