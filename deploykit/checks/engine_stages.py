"""The stage table's rows for the simulations and the engines."""

from collections.abc import Collection, Iterator, Sequence

from deploykit.bundle.measurements import Check
from deploykit.bundle.probes import Probes
from deploykit.bundle.reader import Bundle
from deploykit.checks.pairings import Pairing, all_pairings, target_gpu_pairing
from deploykit.errors import UnavailableError
from deploykit.host.machine import CPU, Device
from deploykit.runtimes.parity import Stage, agreement, relative_error, replay
from deploykit.runtimes.registry import load
from deploykit.runtimes.self_check import remember

_LARGE_NOISE = 0.5


def check_engines_of_export(bundle: Bundle, sets: Sequence[Probes], device: Device) -> list[Check]:
    """On a GPU only the target's engine is built and may fail the export. `auto` passes over a spare that is wrong."""
    target = target_gpu_pairing(bundle.manifest, device)
    chosen = [
        pairing
        for pairing in all_pairings(bundle.manifest, device, with_torch=True)
        if pairing == target or not pairing.runtime.builds_slowly
    ]
    spares = [pairing for pairing in chosen if pairing.device != CPU and pairing != target]
    return check_engines(bundle, chosen, sets, target=target, spares=spares)


def check_engines(
    bundle: Bundle,
    chosen: Sequence[Pairing],
    sets: Sequence[Probes],
    on_files: bool = False,
    target: Pairing | None = None,
    spares: Collection[Pairing] = (),
) -> list[Check]:
    """A runtime that is not installed is skipped, and so is one that cannot load a graph, unless it is needed.

    The `target` is needed, and for each graph some engine on the CPU. One of the `spares` that fails is a warning.
    """
    checks = {pairing: _check_engine(bundle, pairing, sets, on_files) for pairing in chosen}
    run_on_a_cpu = {each.graph for each, check in checks.items() if each.device == CPU and check.verdict != "skipped"}
    for pairing, check in checks.items():
        is_needed = pairing == target or (pairing.device == CPU and pairing.graph not in run_on_a_cpu and not on_files)
        if check.verdict == "skipped" and is_needed and pairing.is_installed:
            checks[pairing] = check.model_copy(update={"verdict": "fail"})
        elif check.verdict == "fail" and pairing in spares:
            checks[pairing] = check.model_copy(update={"verdict": "warn"})
    return list(checks.values())


def _check_engine(bundle: Bundle, pairing: Pairing, sets: Sequence[Probes], on_files: bool) -> Check:
    graph, runtime, device = pairing
    precision = bundle.manifest.graphs[graph].precision
    stage = Stage.of_engine(graph, precision, pairing.engine, on_files)
    try:
        engine = load(runtime, bundle, graph, device)
    except UnavailableError as error:
        return stage.judged("skipped", str(error).rstrip("."))
    check = replay(sets, graph, precision, device, engine.run, stage)
    if not on_files and (len(sets) == 1 or check.verdict == "pass"):
        remember(bundle, engine, check)
    return check


def check_simulations(sets: Sequence[Probes]) -> Iterator[Check]:
    """Quantization is meant to change the logits a little, so these rows have no limit; the accuracy gate judges."""
    probes = sets[-1]
    for target in ("cpu", "gpu"):
        if target in probes.logits:
            ours, theirs = probes.logits[target], probes.logits["float"]
            stage = Stage("simulation", f"float -> simulation for the {target.upper()}")
            error, share = relative_error(ours, theirs), agreement([ours], [theirs])
            if error == float("inf"):
                yield stage.judged("fail", "its output is not finite", top1_agreement=share)
            else:
                note = "quantization changes the logits a lot" if error > _LARGE_NOISE else ""
                yield stage.judged("warn" if note else "pass", note, error=error, top1_agreement=share)
