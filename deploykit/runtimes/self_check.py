"""Replays a bundle's probes the first time that it meets a machine and a runtime, and remembers the result."""

import hashlib
from contextlib import suppress
from pathlib import Path

from deploykit.bundle.manifest import PROBES_FILE
from deploykit.bundle.measurements import Check
from deploykit.bundle.probes import Probes
from deploykit.bundle.reader import Bundle
from deploykit.errors import GateError
from deploykit.host.atomic import write_atomically
from deploykit.host.locations import cache_dir
from deploykit.host.machine import hardware
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.parity import Stage, failure, replay
from deploykit.version import __version__


def self_check(bundle: Bundle, engine: Runtime) -> None:
    try:
        check = Check.model_validate_json(_record(bundle, engine).read_bytes())
    except (OSError, ValueError):
        stage = Stage.of_engine(engine.graph, engine.precision, engine.name)
        check = replay([Probes.of(bundle)], engine.graph, engine.precision, engine.device, engine.run, stage)
        remember(bundle, engine, check)
    if check.verdict == "fail":
        wrong = f"{engine.name} gives wrong answers for this bundle on this machine."
        raise GateError(f"{wrong} {failure(check)} `deploykit verify` tries again.")


def remember(bundle: Bundle, engine: Runtime, check: Check) -> None:
    """An engine that did not run at all may have lacked memory for a moment, so that is not kept."""
    if check.error is not None:
        with suppress(OSError):  # without a cache, the check runs at every start
            (path := _record(bundle, engine)).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, check.model_dump_json().encode())


def _record(bundle: Bundle, engine: Runtime) -> Path:
    files = bundle.manifest.files
    digests = [files[name].sha256 for name in (bundle.manifest.graphs[engine.graph].file, PROBES_FILE) if name in files]
    key = repr([digests, engine.name, engine.version, hardware(engine.device), engine.batch_size, __version__])
    return cache_dir() / "self-checks" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
