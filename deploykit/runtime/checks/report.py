"""The report: one HTML page with no script and no outside resource. The export adds a part about the model."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image

from deploykit.common.bundle.manifest import REPORT_FILE, Manifest
from deploykit.common.bundle.measurements import Accuracy, Estimate
from deploykit.common.bundle.reader import Bundle
from deploykit.common.bundle.writer import update_manifest
from deploykit.common.tasks.base import Decision, Task, format_metric, title_of
from deploykit.common.tasks.drawing import Canvas
from deploykit.errors import BundleError
from deploykit.results import Result
from deploykit.runtime.checks import stage_table
from deploykit.runtime.checks.evaluation import class_names
from deploykit.runtime.checks.gate import Measured
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.source import Source, blaming

log = logging.getLogger(__name__)

_MOST_CHANGES = 200
_MOST_DRAWN, _MOST_PICTURES = 4, 48
_LONGEST_SIDE = 500
_FRAMES_SHOWN = 4
_START_OF_MODEL_PART = "<h2>Model</h2>"


class _ClassRow(NamedTuple):
    name: str
    inputs: int
    metric: str
    float_value: float
    engine_value: float


def render(
    manifest: Manifest,
    version: str,
    measured: Measured | None,
    model_part: str,
    failure: str = "",
    before_repair: Estimate | None = None,
    reviewed: Mapping[int, str] | None = None,
    with_pictures: bool = False,
    falls_back: bool = False,
) -> bytes:
    """Renders the page. After a `failure` it shows what was known by then.

    `reviewed` has labels by position. `falls_back` says that the stored verdict makes float32 answer.
    """
    task, frontend = manifest.make_task(), CpuFrontEnd(manifest.input, manifest.preprocessing, manifest.sampling)
    changes = dict(_changes(task, measured, reviewed or {})) if measured else {}
    changed_pictures = []
    if measured and with_pictures:
        for position in islice(changes, _MOST_PICTURES):
            canvas = Canvas(picture_of(frontend, measured.data[position]), _LONGEST_SIDE)
            changed_pictures.append((changes[position], canvas.in_base64()))
    page = fill(
        "deploykit.runtime.checks",
        "report.html.j2",
        manifest=manifest,
        version=version,
        today=datetime.now(UTC).date(),
        failure=failure,
        precisions=_precisions(manifest, falls_back),
        widths=_widths(manifest),
        threshold=manifest.accuracy.threshold if manifest.accuracy else manifest.meaning.threshold,
        before_repair=before_repair,
        headings=stage_table.HEADINGS,
        stages=[(stage_table.cells(check), check) for check in manifest.checks],
        sizes={name: manifest.files[graph.file].size for name, graph in manifest.graphs.items()},
        pictures=list(islice(_pictures(task, frontend, measured), _MOST_DRAWN)) if measured and task.draws else [],
        changes=list(changes.values())[:_MOST_CHANGES],
        change_count=len(changes),
        changed_pictures=changed_pictures,
        metrics=_metric_rows(manifest.accuracy),
        classes=_class_rows(task, measured) if measured else [],
        model_part=model_part,
    )
    return page.encode(errors="backslashreplace")  # a file's name may not be UTF-8


def fill(package: str, template: str, **values: object) -> str:
    import jinja2  # slow to import

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(files(package).joinpath(template).read_text("utf-8")).render(values)


def renew(bundle: Bundle, accuracy: Accuracy, measured: Measured, reviewed: Mapping[int, str], pictures: bool) -> None:
    """Stores a new verdict, with its report. The part about the model is taken from the old one, if there is one."""
    path, old = bundle.folder / REPORT_FILE, ""
    with suppress(FileNotFoundError):
        old = path.read_text("utf-8", "replace")
    model_part = "".join(old.partition(_START_OF_MODEL_PART)[1:])
    stored = bundle.manifest
    earlier = stored.accuracy if stored.accuracy and stored.accuracy.metrics else stored.earlier_accuracy
    verdicts = {"accuracy": accuracy, "earlier_accuracy": None if accuracy.metrics else earlier}
    renewed = replace(bundle, manifest=stored.model_copy(update=verdicts))
    report = partial(render, measured=measured, model_part=model_part, reviewed=reviewed, with_pictures=pictures)
    if not update_manifest(renewed, partial(report, falls_back=renewed.has_failed)):
        raise BundleError(f"{bundle.folder} was changed while it was measured, so nothing was stored; verify it again.")
    version = Bundle.open(bundle.folder).version
    log.info("Stored the verdict. The version is now %s, and the report is %s.", version, path)


def picture_of(frontend: CpuFrontEnd, source: Source) -> Image.Image:
    """Returns a photo, or some frames of a video side by side."""
    with blaming(source):
        if picture := frontend.still(source, None):
            return picture.as_shown()
        spread = lambda count: np.unique(np.linspace(0, count - 1, _FRAMES_SHOWN, dtype=int)).tolist()  # noqa: E731
        frames, _ = frontend.frames(source, spread, lambda frame: frame.as_shown(), None)
        return Image.fromarray(np.hstack([np.asarray(frame.resize(frames[0].size)) for frame in frames]))


def _precisions(manifest: Manifest, falls_back: bool) -> str:
    if falls_back:
        return "float32, while the verdict is failed"
    method, target = manifest.quantization.method, (manifest.packed or manifest.quantization).target
    if method in ("none", "fp16"):
        return "float32" if method == "none" else "float16 on a GPU, and float32 on a CPU"
    first, *others = manifest.precisions_for(target)
    return f"{first} on a {target.upper()}" + (f", or {' or '.join(others)} where that is faster" if others else "")


def _widths(manifest: Manifest) -> str:
    """Says how many bits the int8 graph really uses."""
    record = manifest.quantization
    if record.method in ("none", "fp16"):
        return ""
    counts = Counter(bits for layer, bits in record.bits.items() if layer not in record.float_layers)
    parts = [f"{count} layers with {bits[0]}-bit weights and {bits[1]}-bit inputs" for bits, count in counts.items()]
    if record.float_layers:
        parts.append(f"{len(record.float_layers)} in float")
    return "; ".join([*parts, f"8-bit weights and inputs in {'any other' if parts else 'each'} quantized layer"])


def _metric_rows(accuracy: Accuracy | None) -> list[list[str]]:
    """Lists each metric's title, with its value for the engine, the float model and the baseline."""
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
        of_float, of_engine = theirs[index].metrics[metric], ours.metrics[metric]
        rows.append(_ClassRow(names[index], ours.inputs, title_of(metric), of_float, of_engine))
    return sorted(rows, key=lambda row: (row.engine_value - row.float_value, row.engine_value))


def _decisions(measured: Measured) -> Iterator[tuple[int, Decision, Decision | None]]:
    """Yields the position of each input that the float model answers, with its decision and the engine's."""
    pairs = zip(measured.reference.decisions, measured.engine.decisions, strict=True)
    return ((position, theirs, ours) for position, (theirs, ours) in enumerate(pairs) if theirs is not None)


def _changes(task: Task, measured: Measured, reviewed: Mapping[int, str]) -> Iterator[tuple[int, list[str]]]:
    """Yields each input whose answer changed, with its name, its label, float's answer and the engine's."""
    data, labels, names = measured.data, measured.data.labels, class_names(task, measured.data)
    for position, theirs, ours in _decisions(measured):
        if ours is None or not task.agree(ours, theirs):
            label = task.describe_label(labels[position], names) if labels else reviewed.get(position, "")
            answer = "none" if ours is None else task.describe(ours, theirs)
            yield position, [data.name_of(position), label, task.describe(theirs, theirs), answer]


def _pictures(task: Task, frontend: CpuFrontEnd, measured: Measured) -> Iterator[tuple[str, str, str]]:
    """Yields inputs by name, with pictures of what the float model and the engine found. Changed answers come first."""
    data = measured.data
    answered = [(position, theirs, ours) for position, theirs, ours in _decisions(measured) if ours is not None]
    for position, theirs, ours in sorted(answered, key=lambda each: task.agree(each[1], each[2])):
        if picture := frontend.still(data[position], None):
            image = picture.as_shown()
            yield data.name_of(position), _drawn(task, image, theirs), _drawn(task, image, ours)


def _drawn(task: Task, image: Image.Image, decision: Decision) -> str:
    """Draws a decision on its image, as a JPEG in base64."""
    canvas = Canvas(image, _LONGEST_SIDE)
    task.draw(canvas, Result("", **task.picture_of(decision)._asdict()), position=0)
    return canvas.in_base64()
