"""The report: one HTML page with no script and no outside resource."""

import base64
from collections.abc import Iterator
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image
from torch import nn

from deploykit.common.datasets.dataset import Dataset
from deploykit.common.tasks.base import Decision, Task, format_metric, title_of
from deploykit.common.tasks.drawing import Canvas
from deploykit.compiler.accelerate.exploring import Exploration
from deploykit.compiler.export import charts
from deploykit.compiler.export.draft import Draft
from deploykit.compiler.export.quantizing import Quantized
from deploykit.compiler.export.repair import RepairAttempt
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.results import Result
from deploykit.runtime.checks import stage_table
from deploykit.runtime.checks.evaluation import class_names
from deploykit.runtime.checks.gate import Measured

_MOST_CHANGES = 200
_MOST_PICTURES = 4
_LONGEST_SIDE = 500


class _ClassRow(NamedTuple):
    name: str
    inputs: int
    metric: str
    float_value: float
    engine_value: float


def render(
    draft: Draft, failure: str, quantized: Quantized | None, repair: RepairAttempt | None, searched: Exploration | None
) -> bytes:
    """Renders the page for a draft. After a `failure` it shows what was known by then."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files("deploykit.compiler.export").joinpath("report.html.j2").read_text("utf-8"))
    manifest, module = draft.manifest, draft.model.network.model
    parts = [(name, type(part).__name__, _parameters(part)) for name, part in module.named_children()]
    task, measured = draft.model.task, draft.measured
    changes = list(_changes(task, measured)) if measured else []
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
        pictures=list(islice(_pictures(draft.model, measured), _MOST_PICTURES)) if measured and task.draws else [],
        changes=changes[:_MOST_CHANGES],
        metrics=_metric_rows(draft),
        classes=_class_rows(task, measured) if measured else [],
        change_count=len(changes),
        search=charts.search_chart(searched) if searched else None,
        not_tried=searched.skipped if searched else [],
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


def _metric_rows(draft: Draft) -> list[list[str]]:
    """Lists each metric's title, with its value for the engine, the float model and the baseline."""
    accuracy = draft.manifest.accuracy
    if accuracy is None:
        return []
    models = (accuracy.metrics, accuracy.float_metrics, accuracy.baseline_metrics)
    return [
        [title_of(name), *(format_metric(name, own[name]) if name in own else "" for own in models)]
        for name in accuracy.metrics
    ]


def _class_rows(task: Task, measured: Measured) -> list[_ClassRow]:
    """Compares the two models on each class. The class that loses most comes first."""
    data, labels = measured.data, measured.data.labels
    if labels is None:
        return []
    theirs, names = task.by_class(measured.reference.decisions, labels), class_names(task, data)
    rows = []
    for index, ours in task.by_class(measured.engine.decisions, labels).items():
        metric = next(iter(ours.metrics))
        rows.append(
            _ClassRow(names[index], ours.inputs, title_of(metric), theirs[index].metrics[metric], ours.metrics[metric])
        )
    return sorted(rows, key=lambda row: (row.engine_value - row.float_value, row.engine_value))


def _decisions(measured: Measured) -> Iterator[tuple[int, Decision, Decision | None]]:
    """Yields the position of each input that the float model answers, with its decision and the engine's."""
    pairs = zip(measured.reference.decisions, measured.engine.decisions, strict=True)
    return ((position, theirs, ours) for position, (theirs, ours) in enumerate(pairs) if theirs is not None)


def _changes(task: Task, measured: Measured) -> Iterator[tuple[str, str, str, str]]:
    """Yields each input whose answer changed: its name, its label, the float model's answer and the engine's."""
    data, labels = measured.data, measured.data.labels
    for position, theirs, ours in _decisions(measured):
        if ours is None or not task.agree(ours, theirs):
            label = task.describe_label(labels[position], class_names(task, data)) if labels else ""
            answer = "none" if ours is None else task.describe(ours, theirs)
            yield _name_within(data, position), label, task.describe(theirs, theirs), answer


def _pictures(model: PreparedModel, measured: Measured) -> Iterator[tuple[str, str, str]]:
    """Yields inputs by name, with pictures of what the float model and the engine found. Changed answers come first."""
    data, task = measured.data, model.task
    answered = [(position, theirs, ours) for position, theirs, ours in _decisions(measured) if ours is not None]
    for position, theirs, ours in sorted(answered, key=lambda each: task.agree(each[1], each[2])):
        if picture := model.reader.frontend.still(data[position], None):
            image = picture.as_shown()
            yield _name_within(data, position), _drawn(task, image, theirs), _drawn(task, image, ours)


def _drawn(task: Task, image: Image.Image, decision: Decision) -> str:
    """Draws a decision on its image, as a JPEG in base64."""
    canvas = Canvas(image, _LONGEST_SIDE)
    task.draw(canvas, Result("", **task.picture_of(decision)._asdict()), position=0)
    return base64.b64encode(canvas.as_jpeg(quality=80)).decode()


def _name_within(data: Dataset, position: int) -> str:
    """Names an input without the folders of the machine that exported."""
    source = data[position]
    if not isinstance(source, Path):
        return f"row {data.rows[position]}"
    root = data.path if data.path.is_dir() else data.path.parent
    if source.is_relative_to(root):
        return str(source.relative_to(root))
    return source.name
