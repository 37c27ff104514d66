"""The report: one HTML page with no script and no outside resource."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import jinja2
from torch import nn

from deploykit.bundle.manifest import Manifest
from deploykit.bundle.measurements import Estimate
from deploykit.checks import stage_table
from deploykit.checks.gate import Measured
from deploykit.datasets.dataset import Dataset
from deploykit.exporting import charts
from deploykit.quant.sensitivity import Profile
from deploykit.quant.simulation import Simulation
from deploykit.training.monitor import Curves

_MOST_CHANGES = 200


@dataclass
class Findings:
    """What an export learns beyond its manifest. A failed one shows what it had so far."""

    network: nn.Module
    data: Dataset | None
    curves: dict[str, Curves] = field(default_factory=dict)
    simulation: Simulation | None = None
    profile: Profile | None = None
    measured: Measured | None = None
    before_repair: Estimate | None = None


def render(manifest: Manifest, findings: Findings, failure: str) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files("deploykit.exporting").joinpath("report.html.j2").read_text("utf-8"))
    simulation, profile, model = findings.simulation, findings.profile, findings.network.get_submodule("model")
    histograms = []
    if simulation and profile:
        histograms = [
            charts.histogram_chart(each.name, profile.histograms[each.name], each.thresholds)
            for each in simulation.quantizers
        ]
    changes = list(_changes(manifest, findings))
    return template.render(
        manifest=manifest,
        failure=failure,
        before_repair=findings.before_repair,
        headings=stage_table.HEADINGS,
        stages=[(stage_table.cells(check), check) for check in manifest.checks],
        sizes={
            name: manifest.files[graph.file].size
            for name, graph in manifest.graphs.items()
            if graph.file in manifest.files
        },
        parameters=_parameters(model),
        parts=[
            (name, type(part).__name__, _parameters(part)) for name, part in model.named_children() if _parameters(part)
        ],
        layers=simulation.layers if simulation and profile else [],
        sensitivity=profile.sensitivity if profile else {},
        histograms=histograms,
        curves=[
            charts.curve_chart(f"{run}: {name}", curve)
            for run, curves in findings.curves.items()
            for name, curve in curves.items()
            if len(curve) > 1
        ],
        changes=changes[:_MOST_CHANGES],
        change_count=len(changes),
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )


def _parameters(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def _changes(manifest: Manifest, findings: Findings) -> Iterator[tuple[str, str, str, str]]:
    """Each input whose class changed: its name within the data, its label, float's class and the engine's."""
    data, measured, names = findings.data, findings.measured, manifest.classes.labels
    if data is None or measured is None:
        return
    labels, root = data.labels, data.path if data.path.is_dir() else data.path.parent
    for position, (ours, theirs) in enumerate(zip(measured.rankings, measured.float_rankings, strict=True)):
        if theirs and ours[:1] != theirs[:1]:
            name = f"row {data.rows[position]}"
            if isinstance(source := data[position], Path):
                name = str(source.relative_to(root)) if source.is_relative_to(root) else source.name
            yield name, names[labels[position]] if labels else "", names[theirs[0]], names[ours[0]] if ours else "none"
