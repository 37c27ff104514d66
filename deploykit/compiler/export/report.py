"""The part of the report that only an export can write: the model, its quantization, its training and the search."""

from collections.abc import Iterator

from torch import nn

from deploykit.compiler.accelerate.exploring import Exploration
from deploykit.compiler.export import charts
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.quantizing import Quantized
from deploykit.runtime.checks.report import fill


def model_part(draft: Draft, quantized: Quantized | None, searched: Exploration | None) -> str:
    module = draft.model.network.model
    parts = [(name, type(part).__name__, _parameters(part)) for name, part in module.named_children()]
    return fill(
        "deploykit.compiler.export",
        "model.html.j2",
        manifest=draft.manifest,
        parameters=_parameters(module),
        parts=[(name, kind, count) for name, kind, count in parts if count],
        layers=quantized.simulation.layers if quantized else [],
        sensitivity=quantized.profile.sensitivity if quantized else {},
        histograms=list(_histograms(quantized)) if quantized else [],
        curves=list(_curves(draft, quantized)),
        search=charts.search_chart(searched) if searched else None,
        not_tried=searched.skipped if searched else [],
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )


def _parameters(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def _histograms(quantized: Quantized) -> Iterator[charts.Chart]:
    for quantizer in quantized.simulation.quantizers:
        histogram = quantized.profile.histograms[quantizer.name]
        yield charts.histogram_chart(quantizer.name, histogram, quantizer.thresholds)


def _curves(draft: Draft, quantized: Quantized | None) -> Iterator[charts.Chart]:
    runs = {}
    if draft.plan.trained:
        runs["Training"] = draft.plan.trained.header.curves
    if quantized:
        runs["PACT"] = quantized.curves
    for run, curves in runs.items():
        for name, curve in curves.items():
            if len(curve) > 1:
                yield charts.curve_chart(f"{run}: {name}", curve)
