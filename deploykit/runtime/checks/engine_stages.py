"""The stage table's rows for the simulations and the engines."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from deploykit.common.bundle.manifest import Manifest
from deploykit.common.bundle.measurements import Check, doubtful_loss
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.machine import CPU, Device
from deploykit.common.tasks.evaluation import agreement
from deploykit.errors import UnavailableError
from deploykit.runtime.checks.expected_loss import distance_for
from deploykit.runtime.checks.pairings import Pairing, all_pairings, target_gpu_pairing
from deploykit.runtime.engines.parity import Stage, replay
from deploykit.runtime.engines.registry import load_tuned
from deploykit.runtime.engines.self_check import remember
from deploykit.spelling import flag

ProbeSets: TypeAlias = Mapping[str, Sequence[Probes]]
"""For each variant: its synthetic probes, followed by those made of real files if there are any."""


def check_engines_of_export(bundle: Bundle, probes: ProbeSets, device: Device) -> list[Check]:
    """Checks the variant that `probes` are for.

    On a GPU only the target's engine is built and may fail the export. `auto` passes over a spare that is wrong.
    """
    (variant,) = probes
    target = target_gpu_pairing(bundle, device)
    if target and (own_graph := bundle.find_graph(target.graph.kind, variant)):
        target = target._replace(graph=own_graph)
    pairings = [each for each in all_pairings(bundle, device, with_torch=True) if each.graph.variant == variant]
    chosen = [pairing for pairing in pairings if pairing == target or not pairing.runtime.builds_slowly]
    spares = [pairing for pairing in chosen if pairing.device != CPU and pairing != target]
    return check_engines(bundle, chosen, probes, target=target, spares=spares)


def check_engines(
    bundle: Bundle,
    chosen: Sequence[Pairing],
    probes: ProbeSets,
    on_files: bool = False,
    target: Pairing | None = None,
    spares: Collection[Pairing] = (),
) -> list[Check]:
    """Checks each pairing's engine. A runtime that is not installed is skipped.

    So is one that cannot load its graph, unless it is needed: the `target` is needed, and so is some engine on the
    CPU for each graph. A failure of one of the `spares` is only a warning.
    """
    rows = [(pairing, _check_engine(bundle, pairing, probes[pairing.graph.variant], on_files)) for pairing in chosen]
    run_on_a_cpu = {each.graph.name for each, check in rows if each.device == CPU and check.verdict != "skipped"}
    judged = []
    for pairing, check in rows:
        is_last_hope = pairing.device == CPU and pairing.graph.name not in run_on_a_cpu and not on_files
        if check.verdict == "skipped" and (pairing == target or is_last_hope) and pairing.is_installed:
            check = check.model_copy(update={"verdict": "fail"})
        elif check.verdict == "fail" and pairing in spares:
            check = check.model_copy(update={"verdict": "warn"})
        judged.append(check)
    return judged


def _check_engine(bundle: Bundle, pairing: Pairing, sets: Sequence[Probes], on_files: bool) -> Check:
    graph, runtime, device = pairing
    stage = Stage.of_engine(graph, pairing.engine_name, on_files)
    try:
        engine = load_tuned(runtime, bundle, graph, device)
    except UnavailableError as error:
        return stage.judged("skipped", str(error).rstrip("."))
    check = replay(bundle.manifest.make_task(), sets, engine, stage)
    # The self-check replays the stored probes alone, so a failure among real files says nothing about it.
    if not on_files and (len(sets) == 1 or check.verdict == "pass"):
        remember(bundle, engine, check)
    return check


def check_simulations(manifest: Manifest, probes: Probes, has_data: bool) -> Iterator[Check]:
    """Checks how far quantization moves the outputs. Where there is data, the accuracy gate judges that instead."""
    task = manifest.make_task()
    cause = (
        "quantization changes the outputs so much that accuracy is probably lost; "
        f"give {flag('data')} with your own images, or accept a loss with {flag('keep')}"
    )
    for target, simulated in probes.simulated.items():
        stage = Stage("simulation", f"float -> simulation for the {target.upper()}")
        error, agreed = task.distance_from_float(simulated, probes.eager), agreement(task, simulated, probes.eager)
        limit = None
        if not has_data and target == manifest.quantization.target:
            limit = distance_for(doubtful_loss(manifest.gate.allowed_loss))
        if math.isinf(error):
            yield stage.judged("fail", "its output is not finite", top1_agreement=agreed)
        else:
            yield stage.compared(error, limit, agreed, cause)
