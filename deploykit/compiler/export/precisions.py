"""Decides in which precisions a bundle may answer: those that keep the accuracy, with the fastest first."""

import logging

from deploykit.common.bundle import graphs as kinds
from deploykit.common.bundle.graphs import GraphKind
from deploykit.common.bundle.measurements import Speed
from deploykit.common.bundle.probes import Probes
from deploykit.common.core.limits import Limits
from deploykit.common.core.precision import Precision, Target
from deploykit.common.host.machine import CPU, hardware
from deploykit.compiler.export.checking import timing_device
from deploykit.compiler.export.draft import Draft
from deploykit.errors import GateError, UnavailableError
from deploykit.runtime.checks import gate
from deploykit.runtime.checks.expected_loss import distance_for
from deploykit.runtime.engines.base import Runtime
from deploykit.runtime.engines.fastest import fastest_first, filled, network_rate, rates_in_turns
from deploykit.runtime.engines.registry import open_checked, open_runtime
from deploykit.runtime.inference.cascade import Cascade
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_AS_NOISY = 1.25  # the other target's graph is not gated, but stands if it is within this factor of the gated one
_TRIFLING_SECONDS = 2e-4  # of one core; reading an input takes longer, so another precision could gain nothing
_WORTH_GATING = 0.8  # of int8's speed; bfloat16 that is slower here will hardly win elsewhere


def choose_precisions(draft: Draft) -> Draft:
    """Times an int8 bundle, gates each further precision that may pay, and lists those that hold."""
    if draft.failed_stage:
        return draft
    draft = _without_a_doubtful_spare(draft)
    if draft.plan.recipe.target == "gpu":
        return with_speed(draft)
    if draft.has_failed and not _may_do_without_int8(draft):
        return draft
    return _with_cpu_precisions(draft)


def _with_cpu_precisions(draft: Draft) -> Draft:
    int8 = open_runtime(draft.bundle, device="cpu", precision="int8")
    accuracy = draft.manifest.accuracy
    is_undecided = accuracy is not None and accuracy.verdict == "warn"
    is_left_to_seal = is_undecided and draft.plan.recipe.strict  # which then judges int8 itself
    is_alone = _is_bound_to_int8(draft) or is_left_to_seal or _is_trifling(draft, int8)
    in_bfloat16 = [] if is_alone else [kinds.ONNX_INT8_WITH_BFLOAT16, kinds.ONNX_BFLOAT16]
    engines = [int8, *filter(None, (_open_like(draft, int8, kind) for kind in (*in_bfloat16, kinds.ONNX_FLOAT32)))]
    rates = dict(zip(engines, rates_in_turns(engines, draft.probes[0].pixels), strict=True))
    preferred = engines
    if accuracy is None or is_undecided:  # int8 is then worth its risk only if it is clearly the faster
        preferred = sorted(engines, key=lambda engine: engine.precision != "bfloat16")
    ranked = [int8] if is_alone else fastest_first(preferred, [rates[engine] for engine in preferred])

    holding: dict[Runtime, Draft] = {}
    for engine in ranked:
        gains = ranked.index(engine) < ranked.index(int8)
        if engine is int8:
            judged = None if draft.has_failed else draft
        elif engine.precision == "int8":
            judged = _gated(draft, engine) if gains and not draft.has_failed else None
        elif engine.precision == "bfloat16" and (draft.has_failed or rates[engine] > _WORTH_GATING * rates[int8]):
            judged = _gated(draft, engine)
        elif engine.precision == "bfloat16":
            log.info("bfloat16 is not offered, since it is much slower than int8.")
            judged = None
        else:
            judged = _as_float(draft) if draft.has_failed else draft
        if judged:
            holding[engine] = judged

    best, chosen = next(iter(holding.items()))
    if accuracy and draft.has_failed:
        log.warning("In int8 the engine %s. So %s answers.", accuracy.gate, best.precision)
    elif accuracy and is_undecided and chosen.measured and chosen.measured.accuracy.verdict == "pass":
        log.warning("Another CPU may answer in plain int8, whose accuracy is undecided: it %s.", accuracy.gate)
    timed = int8 if best.precision == "float32" else best
    speed = _speed(timed, rates[timed], rates[engines[-1]], "float32")
    labels = tuple(engine.graph.kind.label for engine in holding)
    return chosen.with_manifest(precisions=chosen.manifest.precisions | {"cpu": labels}, speed=speed)


def _is_trifling(draft: Draft, int8: Runtime) -> bool:
    """Tells whether int8 holds and takes so little time that no other precision is worth building."""
    rate = network_rate(int8, filled(draft.probes[0].pixels, int8.batch_size), seconds=0.05)
    return int8.tuning.threads / rate < _TRIFLING_SECONDS and not draft.has_failed


def _is_bound_to_int8(draft: Draft) -> bool:
    """Tells whether int8 was asked for whatever its speed: with few bits, or by a user's PACT run."""
    trained = draft.plan.trained
    return bool(draft.manifest.quantization.bits or (trained and trained.is_pact))


def _may_do_without_int8(draft: Draft) -> bool:
    """Tells whether to leave int8 out, as the last step of repair. That cannot help against a baseline."""
    accuracy = draft.manifest.accuracy
    assert accuracy is not None
    lost_to_float = all(each.against == "float" for each in accuracy.gates if each.verdict == "fail")
    return lost_to_float and draft.plan.gate.repair and not draft.plan.recipe.strict and not _is_bound_to_int8(draft)


def _open_like(draft: Draft, int8: Runtime, kind: GraphKind) -> Runtime | None:
    graph = draft.bundle.find_graph(kind)
    if graph is None or kind not in int8.takes["cpu"]:
        return None
    try:
        return open_checked(type(int8), draft.bundle, graph, CPU)
    except UnavailableError:  # this CPU has no bfloat16
        return None
    except GateError:
        log.info("%s is not offered, since it changes the outputs too much.", kind.label)
        return None


def _gated(draft: Draft, engine: Runtime) -> Draft | None:
    """Returns the draft with this engine's accuracy, or None if there is any reason to doubt the engine."""
    label = engine.graph.kind.label
    if draft.measured is None:
        probes = draft.probes[-1]
        distance = draft.model.task.distance_from_float(engine.run(probes.pixels), probes.eager)
        if distance <= distance_for(draft.manifest.gate.allowed_loss):
            return draft
        log.info("%s is not offered, since it has an error of %.2g against float.", label, distance)
        return None
    cascade = Cascade.of_one(draft.bundle, engine, "auto", Limits())
    measured = gate.measure_again(cascade, draft.measured, draft.inputs.metric)
    gates = measured.accuracy.gates
    short = [each for each in gates if each.falls_short or (draft.plan.recipe.strict and each.verdict != "pass")]
    if short:
        log.info("%s is not offered, since it %s.", label, short[0])
        return None
    return draft.with_measured(measured)


def _as_float(draft: Draft) -> Draft:
    """Returns the draft with the float model's own accuracy, for when that answers in place of int8."""
    assert draft.measured is not None
    cascade = Cascade.open(draft.bundle, "auto", "auto", "cpu", "float32", Limits())
    return draft.with_measured(gate.of_reference(cascade, draft.measured, draft.inputs.metric))


def doubtful_spare(draft: Draft, probes: Probes) -> Target | None:
    """Names the other target, if its int8 graph is further from float than the gate has vouched for."""
    target, task = draft.plan.recipe.target, draft.model.task
    distances = {grid: task.distance_from_float(outputs, probes.eager) for grid, outputs in probes.simulated.items()}
    vouched = max(_AS_NOISY * distances[target], distance_for(draft.manifest.gate.allowed_loss))
    (spare,) = distances.keys() - {target}
    return spare if distances[spare] > vouched or draft.has_failed else None


def _without_a_doubtful_spare(draft: Draft) -> Draft:
    if (spare := doubtful_spare(draft, draft.probes[-1])) is None:
        return draft
    log.warning(
        "The %s's int8 graph is further from float than the gate has vouched for, so it does not answer by "
        "default; export with %s to fit and gate it.",
        *(spare.upper(), flag("target", spare)),
    )
    return draft.with_manifest(precisions=draft.manifest.precisions | {spare: ("float32",)})


def with_speed(draft: Draft) -> Draft:
    """Times what `predict` would choose: int8 on a GPU against float16, and anything else against float32.

    Float32 is not timed where it would need a slow build of its own.
    """
    if draft.failed_stage or draft.plan.recipe.quant == "none":
        return draft
    engine = open_runtime(draft.bundle, device=timing_device(draft))
    has_half = engine.device != CPU and draft.bundle.find_graph(kinds.ONNX_FLOAT16) is not None
    against = "float16" if engine.precision == "int8" and has_half else "float32"
    if against == "float32" and (engine.precision == "float32" or engine.builds_slowly):
        return draft
    float_engine = open_runtime(draft.bundle, engine.name, str(engine.device), against)
    rate, float_rate = rates_in_turns([engine, float_engine], draft.probes[0].pixels)
    return draft.with_manifest(speed=_speed(engine, rate, float_rate, float_engine.precision))


def _speed(engine: Runtime, rate: float, float_rate: float, float_precision: Precision) -> Speed:
    return Speed(
        runtime=engine.name,
        hardware=hardware(engine.device),
        precision=engine.precision,
        precision_label=engine.graph.kind.label,
        rate=rate,
        float_rate=float_rate,
        float_precision=float_precision,
    )
