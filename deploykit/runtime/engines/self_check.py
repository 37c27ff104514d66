"""Replays a bundle's probes the first time that it meets a machine and a runtime, and remembers the result."""

from contextlib import suppress
from pathlib import Path

from deploykit.common.bundle.measurements import Check
from deploykit.common.bundle.probes import Probes, probes_file
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.locations import record_path, store_record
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
        probes = [Probes.of(bundle, engine.graph.variant)]
        check = replay(bundle.manifest.make_task(), probes, engine, Stage.of_engine(engine.graph, engine.name))
        remember(bundle, engine, check)
    if check.verdict == "fail":
        wrong = f"{engine.name} gives wrong answers for this bundle on this machine."
        raise GateError(f"{wrong} {failure(check)} `deploykit verify` tries again.")


def remember(bundle: Bundle, engine: Runtime, check: Check) -> None:
    """Stores a check, unless the engine did not run at all: it may have lacked memory for a moment."""
    if check.error is not None:
        with suppress(OSError):  # without a cache, the check runs at every start
            store_record(_record(bundle, engine), check.model_dump_json())


def _record(bundle: Bundle, engine: Runtime) -> Path:
    digests = [engine.graph.file.sha256, bundle.stored(probes_file(engine.graph.variant)).sha256]
    run_as = [engine.graph.kind, engine.name, engine.version, engine.batch_size]  # one file may run in two precisions
    return record_path("self-checks", digests, run_as, hardware(engine.device), __version__)
