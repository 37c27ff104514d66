"""Quantizes the planner's candidate, and adds it to a draft as the first variant of its cascade."""

from dataclasses import replace

import torch

from deploykit.common.bundle.manifest import Variant
from deploykit.common.bundle.probes import probes_file
from deploykit.common.host.machine import Device
from deploykit.compiler.accelerate.candidates import Candidate, rewritten
from deploykit.compiler.accelerate.heads import HEAD_LAYER
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.probing import real_probes, synthetic_probes, with_simulation
from deploykit.compiler.export.writing import write_lowered
from deploykit.compiler.graphs.capture import capture
from deploykit.compiler.quant.template import export_template
from deploykit.compiler.quant.widths import WidthRules
from deploykit.compiler.training.calibrating import calibrated_simulation
from deploykit.compiler.training.devices import torch_device
from deploykit.runtime.checks.engine_stages import check_engines_of_export
from deploykit.runtime.engines.parity import in_order

FAST = "fast"


def with_cheap_variant(draft: Draft, candidate: Candidate) -> Draft:
    """Writes and checks its graphs. It is calibrated at 8 bits, and leaves the same layers in float as the full one."""
    fitting, verdict, plan = draft.inputs.fitting, draft.inputs.verdict, draft.plan
    assert fitting is not None
    assert verdict is not None
    model = rewritten(draft.model, candidate)
    program = capture(model.network, model.spec)
    at_8_bits = replace(plan.quantization, widths=WidthRules())
    simulation, _ = calibrated_simulation(at_8_bits, model, program, fitting, None, torch_device(plan.device))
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
    checks = check_engines_of_export(draft.bundle, {FAST: probes}, Device.parse(plan.device))
    return draft.with_manifest(checks=tuple(in_order([*draft.manifest.checks, *checks])))


def at_threshold(draft: Draft, min_confidence: float) -> Draft:
    cheap, full = draft.manifest.variants
    return draft.with_manifest(variants=(cheap.model_copy(update={"least_confidence": min_confidence}), full))
