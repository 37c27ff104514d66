"""Replays a bundle's probes the first time that it meets a machine and a runtime, and remembers the result."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from deploykit.common.bundle.measurements import Check
from deploykit.common.bundle.probes import Probes, probes_file
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import Pixels
from deploykit.common.core.outputs import Outputs, rows_of
from deploykit.common.host.atomic import write_atomically
from deploykit.common.host.locations import cache_dir
from deploykit.common.host.machine import hardware
from deploykit.errors import GateError
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.parity import Stage, failure, replay
from deploykit.version import __version__


def self_check(bundle: Bundle, engine: Runtime) -> None:
    """Raises GateError if the engine does not give the outputs that the bundle's probes hold."""
    try:
        check = Check.model_validate_json(_record(bundle, engine).read_bytes())
    except (OSError, ValueError):
        graph = engine.graph
        probes = [Probes.of(bundle, graph.variant)]
        stage = Stage.of_engine(graph, engine.name)
        check = replay(bundle.manifest.make_task(), probes, graph.kind, engine.device, in_whole_batches(engine), stage)
        remember(bundle, engine, check)
    if check.verdict == "fail":
        wrong = f"{engine.name} gives wrong answers for this bundle on this machine."
        raise GateError(f"{wrong} {failure(check)} `deploykit verify` tries again.")


def in_whole_batches(engine: Runtime) -> Callable[[Pixels], Outputs]:
    """Like `engine.run`, but repeats a few probes to fill a batch, since a whole batch may take other kernels."""

    def run(pixels: Pixels) -> Outputs:
        if not 1 < len(pixels) < engine.batch_size:
            return engine.run(pixels)
        return rows_of(engine.run(pixels[np.arange(engine.batch_size) % len(pixels)]), 0, len(pixels))

    return run


def remember(bundle: Bundle, engine: Runtime, check: Check) -> None:
    """An engine that did not run at all may have lacked memory for a moment, so that is not kept."""
    if check.error is not None:
        with suppress(OSError):  # without a cache, the check runs at every start
            path = _record(bundle, engine)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, check.model_dump_json().encode())


def _record(bundle: Bundle, engine: Runtime) -> Path:
    digests = [engine.graph.file.sha256, bundle.stored(probes_file(engine.graph.variant)).sha256]
    run_as = [engine.graph.kind, engine.name, engine.version, engine.batch_size]  # one file may run in two precisions
    key = repr([digests, run_as, hardware(engine.device), __version__])
    return cache_dir() / "self-checks" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
