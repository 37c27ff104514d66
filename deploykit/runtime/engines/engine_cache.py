"""The cache of compiled engines. It lives in the user's cache, so a bundle can be read-only and shared."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from deploykit.common.host.locations import cache_dir
from deploykit.common.host.scratch import write_atomically

log = logging.getLogger(__name__)

_QUICK_ENGINES_BYTES = 2 * 10**9


@dataclass(frozen=True)
class EngineKey:
    """Everything that an engine depends on."""

    graph_sha256: str
    max_batch: int
    runtime: str
    version: str
    hardware: str

    @property
    def path(self) -> Path:
        """Engines of one graph for other versions and hardware share the first part of the name."""
        family, own = (_digest(repr(key).encode())[:16] for key in (replace(self, version="", hardware=""), self))
        return cache_dir() / "engines" / f"{self.runtime}-{family}-{own}.engine"


@dataclass(frozen=True)
class SerializedEngine:
    plan: bytes
    layers: dict[str, int]
    """How many convolutions and matrix products run in each precision."""


def cached_engine(
    key: EngineKey, build: Callable[[], SerializedEngine], rejected: SerializedEngine | None = None, quick: bool = False
) -> SerializedEngine:
    """Builds at most once, however many processes ask. `rejected` is a cached engine that would not load.

    A `quick` build takes seconds, so it is not announced, and the least recently used of its kind are cleared away.
    """
    if (engine := _read(key)) and engine != rejected:
        with suppress(OSError):
            os.utime(key.path)
        return engine
    from filelock import FileLock  # slow to import

    with ExitStack() as stack:
        try:
            key.path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(key.path.with_suffix(".lock")))
        except OSError as error:
            log.warning(
                "The engine is not kept: %s is not writable (%s); set DEPLOYKIT_CACHE.", cache_dir(), error.strerror
            )
            return build()
        if (engine := _read(key)) and engine != rejected:  # another process built it while this one waited
            return engine
        if not quick or key.path.exists():
            _announce(key, rejected is not None)
        engine = build()
        header = {"key": asdict(key), "layers": engine.layers, "sha256": _digest(engine.plan)}
        try:
            write_atomically(key.path, json.dumps(header).encode() + b"\n", engine.plan)
        except OSError as error:
            log.warning("The engine is not kept in %s: %s.", cache_dir(), error.strerror)
        if quick:
            _make_room(key)
        return engine


def _make_room(key: EngineKey) -> None:
    """Removes the runtime's least recently used engines beyond the limit, but never the one for `key`."""
    with suppress(OSError):  # another process may be clearing too
        engines = key.path.parent.glob(f"{key.runtime}-*.engine")
        total = 0
        for path in sorted(engines, key=lambda path: path.stat().st_mtime, reverse=True):
            total += path.stat().st_size
            if total > _QUICK_ENGINES_BYTES and path != key.path:
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _header(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(4096))
    except (OSError, ValueError, RecursionError):
        return {}
    return header if isinstance(header, dict) and header.keys() == {"key", "layers", "sha256"} else {}


def _read(key: EngineKey) -> SerializedEngine | None:
    if (header := _header(key.path)).get("key") != asdict(key):
        return None
    try:
        with key.path.open("rb") as file:
            file.readline()
            plan = file.read(os.fstat(file.fileno()).st_size)
    except OSError:  # it has just been cleared away
        return None
    return SerializedEngine(plan, header["layers"]) if _digest(plan) == header["sha256"] else None


def _announce(key: EngineKey, rejected: bool) -> None:
    family = key.path.stem.rpartition("-")[0]
    others = [header["key"] for path in key.path.parent.glob(f"{family}-*.engine") if (header := _header(path))]
    if key.path.exists():
        log.warning(
            "The cached engine %s %s, so it is rebuilt.", key.path, "does not load" if rejected else "is damaged"
        )
    elif others:
        log.warning(
            "The cached engine is for %s %s on %s, so it is rebuilt for %s on %s.",
            *(key.runtime, others[0].get("version"), others[0].get("hardware"), key.version, key.hardware),
        )
    else:
        log.info("Building the %s engine for %s; it is cached for later runs.", key.runtime, key.hardware)
