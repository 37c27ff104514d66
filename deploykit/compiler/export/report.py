"""The report: one HTML page with no script and no outside resource."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
from torch import nn

from deploykit.common.datasets.dataset import Dataset
from deploykit.common.tasks.base import title_of
from deploykit.compiler.export import charts
from deploykit.compiler.export.acceleration import Searched
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.quantizing import Quantized
from deploykit.compiler.export.repair import RepairAttempt
from deploykit.compiler.export.report_pictures import picture_pairs
from deploykit.compiler.export.search_chart import search_chart
from deploykit.runtime.checks import stage_table
from deploykit.runtime.checks.evaluation import class_names

_MOST_CHANGES = 200


class _Change(NamedTuple):
    """A row of the table of inputs whose answer changed."""

    input: str
    label: str
    float_answer: str
    engine_answer: str


class _ClassRow(NamedTuple):
    name: str
    inputs: int
    metric: str
    float_value: float
    engine_value: float


def render(
    draft: Draft, failure: str, quantized: Quantized | None, repair: RepairAttempt | None, searched: Searched | None
) -> bytes:
    """Renders the page for a draft. After a `failure` it shows what was known by then."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files("deploykit.compiler.export").joinpath("report.html.j2").read_text("utf-8"))
    manifest, module = draft.manifest, draft.model.network.model
    parts = [(name, type(part).__name__, _parameters(part)) for name, part in module.named_children()]
    changes, data = list(_changes(draft)), draft.inputs.verdict
    page = template.render(
        manifest=manifest,
        failure=failure,
        threshold=manifest.accuracy.threshold if manifest.accuracy else manifest.meaning.threshold,
        before_repair=repair.before if repair else None,
        headings=stage_table.HEADINGS,
        stages=[(stage_table.cells(check), check) for check in manifest.checks],
        sizes={name: manifest.files[graph.file].size for name, graph in manifest.graphs.items()},
        parameters=_parameters(module),
        parts=[(name, kind, count) for name, kind, count in parts if count],
        layers=quantized.simulation.layers if quantized else [],
        sensitivity=quantized.profile.sensitivity if quantized else {},
        histograms=list(_histograms(quantized)) if quantized else [],
        curves=list(_curves(draft, quantized)),
        pictures=[(_name_within(data, pair.position), pair) for pair in picture_pairs(draft) if data],
        changes=changes[:_MOST_CHANGES],
        metrics=_metric_rows(draft),
        classes=_class_rows(draft),
        change_count=len(changes),
        search=search_chart(*searched) if searched else None,
        not_tried=searched.exploration.skipped if searched else [],
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )
    return page.encode(errors="backslashreplace")  # a file's name may not be UTF-8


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


def _metric_rows(draft: Draft) -> list[tuple[str, float, float | None, float | None]]:
    """Each metric's title, with its value for the engine, the float model and the baseline."""
    accuracy = draft.manifest.accuracy
    if accuracy is None:
        return []
    return [
        (title_of(name), value, accuracy.float_metrics.get(name), accuracy.baseline_metrics.get(name))
        for name, value in accuracy.metrics.items()
    ]


def _class_rows(draft: Draft) -> list[_ClassRow]:
    """The class that loses most comes first."""
    data, measured, task = draft.inputs.verdict, draft.measured, draft.model.task
    labels = data.labels if data else None
    if data is None or measured is None or labels is None:
        return []
    theirs, names = task.by_class(measured.reference.decisions, labels), class_names(task, data)
    rows = []
    for index, ours in task.by_class(measured.engine.decisions, labels).items():
        metric = next(iter(ours.metrics))
        rows.append(
            _ClassRow(names[index], ours.inputs, title_of(metric), theirs[index].metrics[metric], ours.metrics[metric])
        )
    return sorted(rows, key=lambda row: (row.engine_value - row.float_value, row.engine_value))


def _changes(draft: Draft) -> Iterator[_Change]:
    data, measured, task = draft.inputs.verdict, draft.measured, draft.model.task
    if data is None or measured is None:
        return
    labels = data.labels
    for position, (ours, theirs) in enumerate(
        zip(measured.engine.decisions, measured.reference.decisions, strict=True)
    ):
        if theirs is None or (ours is not None and task.agree(ours, theirs)):
            continue
        yield _Change(
            input=_name_within(data, position),
            label=task.describe_label(labels[position], class_names(task, data)) if labels else "",
            float_answer=task.describe(theirs, theirs),
            engine_answer="none" if ours is None else task.describe(ours, theirs),
        )


def _name_within(data: Dataset, position: int) -> str:
    """An input's name, without the folders of the machine that exported."""
    source = data[position]
    if not isinstance(source, Path):
        return f"row {data.rows[position]}"
    root = data.path if data.path.is_dir() else data.path.parent
    if source.is_relative_to(root):
        return str(source.relative_to(root))
    return source.name
