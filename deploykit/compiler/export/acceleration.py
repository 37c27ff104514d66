"""The step of `--accelerate`: search, add the cheap variant, gate the cascade, and step back if it falls short."""

import logging

import torch

from deploykit.common.bundle.manifest import Variant
from deploykit.common.bundle.measurements import Acceleration, Accuracy, Estimate
from deploykit.common.bundle.probes import Probes, probes_file
from deploykit.common.config.schema import Recipe
from deploykit.common.core.limits import Limits
from deploykit.compiler.accelerate.candidates import Candidate, rewritten
from deploykit.compiler.accelerate.exploring import Exploration, explore
from deploykit.compiler.accelerate.heads import HEAD_LAYER
from deploykit.compiler.accelerate.search import LEAST_SPEEDUP, Choice
from deploykit.compiler.export.checking import measure_accuracy, timing_device
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.probing import real_probes, synthetic_probes, with_simulation
from deploykit.compiler.export.writing import write_lowered
from deploykit.compiler.quant.template import export_template
from deploykit.compiler.training.calibrating import calibrated_simulation
from deploykit.compiler.training.devices import torch_device
from deploykit.errors import GateError, ModelError, first_line
from deploykit.runtime.bench.cascade_timing import against_its_last_variant
from deploykit.runtime.checks.engine_stages import check_engines_of_export
from deploykit.runtime.checks.pairings import open_tested
from deploykit.runtime.engines.fastest import filled, network_rate
from deploykit.runtime.engines.parity import failure, in_order
from deploykit.runtime.engines.registry import open_runtime
from deploykit.runtime.inference.cascade import Cascade
from deploykit.spelling import flag

log = logging.getLogger(__name__)
FAST = "fast"


class _NoGainError(Exception):
    """Why the bundle stays plain int8, as a clause."""


def accelerate(plain: Draft) -> tuple[Draft, Exploration | None]:
    """Adds a cheap variant, if one is asked for and holds. Either way the manifest says what was found."""
    if plain.has_failed or not plain.plan.recipe.accelerate:
        return plain, None
    searched = None
    try:
        searched = _explore(plain)
        draft, searched.chosen = _accelerated(plain, searched)
    except _NoGainError as reason:
        for file in plain.folder.iterdir():
            if file.name not in plain.manifest.files:
                file.unlink()
        log.warning("The bundle stays plain int8, since %s.", reason)
        return plain.with_manifest(acceleration=Acceleration(reason_for_none=str(reason))), searched
    log.info("Accelerated: %s.", draft.manifest.acceleration)
    return draft, searched


def _explore(plain: Draft) -> Exploration:
    data, minutes = plain.inputs.for_search, plain.plan.recipe.search_minutes
    if data is None:
        raise _NoGainError(
            f"{flag('accelerate', True)} has no inputs to search on; "
            f"give {flag('data')} with several hundred that are not in {flag('val')}"
        )
    has_labels = "with" if data.all_labels is not None else "without"
    log.info("Searching for up to %g minutes, on %d inputs %s labels.", minutes, len(data), has_labels)
    if plain.plan.recipe.target == "gpu":
        measured_on = "the CPU too" if timing_device(plain) == "cpu" else "the GPU"
        log.warning(
            "The search ranks its candidates by their time on this CPU, and a GPU may rank them otherwise. "
            "The speed-up of the one that it chooses is measured on %s.",
            measured_on,
        )
    accuracy = plain.manifest.accuracy
    assert accuracy is not None
    return explore(plain.model, data, accuracy, _network_seconds(plain), plain.plan.gate.kept, 60 * minutes)


def _network_seconds(plain: Draft) -> float:
    """Times the full int8 network for one image or clip, on one core."""
    engine = open_runtime(plain.bundle, device="cpu")
    batch = filled(Probes.of(plain.bundle).pixels, engine.batch_size)
    return engine.tuning.threads / network_rate(engine, batch, seconds=1)


def _accelerated(plain: Draft, found: Exploration) -> tuple[Draft, Choice]:
    searched, keep = len(found.search.reference), plain.plan.gate.kept
    if not found.has_enough_data:
        remedy = f"give several hundred in {flag('data')}, with many of the rarest class"
        if searched < len(plain.inputs.for_search or ()):
            remedy = f"raise {flag('search_minutes')}"
        raise _NoGainError(
            f"{searched} inputs are too few to show that anything keeps {keep:.1%}; {remedy}, or lower {flag('keep')}"
        )
    if found.best is None:
        raise _NoGainError(f"nothing that was tried is faster and keeps {keep:.1%}")

    candidate = found.best.trial.candidate
    log.info("Quantizing the fast variant: %s.", candidate)
    try:
        draft = _with_cheap_variant(plain, candidate)
    except (ModelError, GateError) as error:
        raise _NoGainError(f"the fast variant cannot be exported ({first_line(error)})") from error
    if draft.failed_stage:
        raise _NoGainError(f"the fast variant fails a check ({failure(draft.failed_stage)})")
    if len(open_tested(draft.bundle, plain.device).variants) == 1:
        raise _NoGainError("no runtime here can measure the fast variant")

    draft, choice, rejected = _first_that_holds(draft, plain, [found.best, *found.search.safer_than(found.best)])
    assert plain.inputs.verdict is not None
    cascade = Cascade.open(draft.bundle, "auto", "auto", timing_device(draft), "auto", Limits())
    timed = against_its_last_variant(cascade, plain.inputs.verdict)
    if timed.speedup < LEAST_SPEEDUP:
        raise _NoGainError(f"the best cascade ran only {timed.speedup:.2f} times as fast from file to answer")
    record = Acceleration(speedup=timed.speedup, handed_on=timed.handed_on, searched=searched, rejected=rejected)
    return draft.with_manifest(acceleration=record), choice


def _first_that_holds(draft: Draft, plain: Draft, choices: list[Choice]) -> tuple[Draft, Choice, int]:
    """Gates the choices in turn, and returns the first that holds, with its draft and its place in the list."""
    assert plain.manifest.accuracy is not None
    keep, strict = plain.plan.gate.kept, plain.plan.recipe.strict
    for rejected, choice in enumerate(choices):
        measured = measure_accuracy(_at_threshold(draft, choice.min_confidence))
        assert measured.manifest.accuracy is not None
        short = shortfall(measured.manifest.accuracy, plain.manifest.accuracy, keep, strict)
        if short is None:
            return measured, choice, rejected
        log.info("With about %.0f%% handed on, the cascade %s. That is not enough.", 100 * choice.handed_on, short)
    raise _NoGainError(f"on inputs that the search never saw, even its safest cascade only {short}")


def shortfall(cascade: Accuracy, plain: Accuracy, keep: float, strict: bool) -> Estimate | None:
    """Finds a measure that rules a cascade out. With plain int8 to fall back on, one that is merely short does."""
    values_of_plain = {(each.measure, each.against): each.value for each in plain.gates}
    for ours in cascade.gates:
        of_plain = values_of_plain.get((ours.measure, ours.against), 1)
        least = min(ours.wanted, of_plain)
        if ours.kind == "bound":  # int8's own noise differs by more, so only what the cascade adds counts
            least = of_plain - (1 - keep)
        elif ours.kind == "expected":  # it is a rougher count of the same differences
            least = 0
        elif ours.kind == "agreement":  # that limit says nothing of `keep`
            least = max(least, of_plain - (1 - keep))
        if ours.value < least or ours.verdict == "fail" or (strict and ours.verdict != "pass"):
            return ours
    return None


def _with_cheap_variant(draft: Draft, candidate: Candidate) -> Draft:
    """Quantizes a candidate at 8 bits, with the full model's layers in float, and adds it as the first variant."""
    fitting, verdict, recipe = draft.inputs.fitting, draft.inputs.verdict, draft.plan.recipe
    assert fitting is not None
    assert verdict is not None
    model = rewritten(draft.model, candidate)
    at_8_bits = Recipe(target=recipe.target, calibration=recipe.calibration)
    simulation, _ = calibrated_simulation(at_8_bits, model, fitting, None, torch_device(recipe.device))
    simulation.move(torch.device("cpu"))

    in_float = {*draft.manifest.quantization.float_layers, HEAD_LAYER}
    probes = [
        with_simulation(each, simulation, model, in_float)
        for each in (synthetic_probes(model), real_probes(model, verdict))
    ]
    template = export_template(simulation, model.spec)
    graphs, _ = write_lowered(draft.folder, FAST, template, simulation, model, probes, in_float)
    probes[0].write(draft.folder / probes_file(FAST))

    variant = Variant(
        name=FAST, description=str(candidate), input=model.spec, preprocessing=model.preprocessing, least_confidence=0
    )
    draft = draft.with_manifest(graphs=draft.manifest.graphs | graphs, variants=(variant, *draft.manifest.variants))
    draft = draft.with_files(probes_file(FAST), *(graph.file for graph in graphs.values()))
    checks = check_engines_of_export(draft.bundle, {FAST: probes}, draft.device)
    return draft.with_manifest(checks=tuple(in_order([*draft.manifest.checks, *checks])))


def _at_threshold(draft: Draft, min_confidence: float) -> Draft:
    cheap, full = draft.manifest.variants
    return draft.with_manifest(variants=(cheap.model_copy(update={"least_confidence": min_confidence}), full))
