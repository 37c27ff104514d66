"""Adds a candidate to a draft as its first variant, and runs that on the real engine."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from deploykit.common.bundle.graphs import Graph
from deploykit.common.bundle.manifest import Variant
from deploykit.common.bundle.probes import Probes, probes_file
from deploykit.common.config.schema import Recipe
from deploykit.common.core.outputs import NOVELTY, OutputSpec
from deploykit.common.datasets.dataset import Dataset
from deploykit.compiler.accelerate.rewrites import HEAD_LAYER, Candidate
from deploykit.compiler.accelerate.search import Trial
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.precisions import doubtful_spare
from deploykit.compiler.export.probing import real_probes, synthetic_probes, with_simulation
from deploykit.compiler.export.writing import write_float_variant, write_lowered
from deploykit.compiler.quant.template import export_template
from deploykit.compiler.training.calibrating import calibrated_simulation
from deploykit.compiler.training.devices import torch_device
from deploykit.runtime.checks.engine_stages import check_engines_of_export
from deploykit.runtime.engines.parity import in_order
from deploykit.runtime.inference.cascade import Answered, Cascade
from deploykit.runtime.inference.streaming import AtRest
from deploykit.runtime.inference.workers import Workers

FAST = "fast"

_TAKEN_FOR_NOVEL = 0.03  # of ordinary inputs


def with_cheap_variant(plain: Draft, candidate: Candidate, in_int8: bool) -> Draft:
    """Writes and checks the candidate's graphs. The variant answers everything, until it is given its thresholds."""
    model, verdict = candidate.model, plain.inputs.verdict
    assert verdict is not None
    probes = [synthetic_probes(model), real_probes(model, verdict)]
    if in_int8:
        graphs, probes = _quantized(plain, candidate, probes)
    else:
        graphs = write_float_variant(plain.folder, FAST, model)
    probes[0].write(plain.folder / probes_file(FAST))

    is_guarded = NOVELTY in model.objective.output_names
    variant = Variant(
        name=FAST,
        description=str(candidate),
        input=model.spec,
        preprocessing=model.preprocessing,
        outputs=model.task.outputs + (OutputSpec(name=NOVELTY, shape=(1,)),) * is_guarded,
        origin=model.origin if candidate.is_student else None,
        least_confidence=0,
    )
    draft = plain.with_manifest(graphs=plain.manifest.graphs | graphs, variants=(variant, *plain.manifest.variants))
    draft = draft.with_files(probes_file(FAST), *(graph.file for graph in graphs.values()))
    checks = check_engines_of_export(draft.bundle, {FAST: probes}, draft.device)
    return draft.with_manifest(checks=tuple(in_order([*draft.manifest.checks, *checks])))


def _quantized(plain: Draft, candidate: Candidate, probes: list[Probes]) -> tuple[dict[str, Graph], list[Probes]]:
    """Quantizes at 8 bits. What the full model has in float stays so, and the other target must be no noisier."""
    model, fitting, recipe = candidate.model, plain.inputs.fitting, plain.plan.recipe
    assert fitting is not None
    at_8_bits = Recipe(target=recipe.target, calibration=recipe.calibration)
    simulation, _ = calibrated_simulation(at_8_bits, model, fitting, None, torch_device(recipe.device))
    simulation.move(torch.device("cpu"))
    in_float = {HEAD_LAYER, *(() if candidate.is_student else plain.manifest.quantization.float_layers)}
    probes = [with_simulation(each, simulation, model, in_float) for each in probes]
    template = export_template(simulation, model.spec)
    graphs, _ = write_lowered(plain.folder, FAST, template, simulation, model, probes, in_float)
    spare = doubtful_spare(plain, probes[-1])
    return {name: graph for name, graph in graphs.items() if graph.grid != spare}, probes


def with_thresholds(draft: Draft, **thresholds: float | None) -> Draft:
    cheap, full = draft.manifest.variants
    return draft.with_manifest(variants=(cheap.model_copy(update=thresholds), full))


def on_the_engine(candidate: Candidate, cascade: Cascade, data: Dataset, unseen: int) -> tuple[Trial, float | None]:
    """Judges the first variant alone. Also returns the novelty above which the trial hands inputs on.

    That comes from the first `unseen` inputs, since the examples that the measure was fitted to are never novel.
    """
    trial, novelties = Trial(candidate), {}

    def keep(_: Sequence[str], answered: Sequence[Answered]) -> Sequence[Answered]:
        return answered

    with closing(Workers(replace(cascade, variants=cascade.variants[:1]))) as workers:
        for position, outcome in enumerate(workers.stream(AtRest(data), keep)):
            if isinstance(outcome, Answered):
                trial.record(position, outcome.answer)
                novelties[position] = outcome.novelty
    if NOVELTY not in candidate.model.objective.output_names or not novelties:
        return trial, None
    most = float(np.quantile([each for at, each in novelties.items() if at < unseen], 1 - _TAKEN_FOR_NOVEL))
    trial.confidences = {at: each for at, each in trial.confidences.items() if novelties[at] <= most}
    return trial, most
