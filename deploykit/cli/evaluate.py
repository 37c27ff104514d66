"""`deploykit eval`."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from deploykit.cli import options
from deploykit.cli.options import bundle_path, keywords_of
from deploykit.cli.output import print_table

if TYPE_CHECKING:
    from deploykit.api.evaluation import Evaluation

log = logging.getLogger(__name__)


def evaluate(
    context: Context,
    data: Annotated[
        Path, Argument(help="Class folders, a list, COCO JSON, VOC, YOLO, images with masks, .npz or HDF5.")
    ],
    bundle: options.Bundle = None,
    runtime: options.Runtime = "auto",
    frontend: options.FrontEnd = "auto",
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    by_class: Annotated[bool, Option("--by-class", help="Also give each class, worst first.")] = False,
    confusions: Annotated[int, Option(min=0, metavar="N", help="Also give the N commonest confusions.")] = 0,
    threshold: options.Threshold = None,
    keyframes: options.Keyframes = False,
    min_recall: Annotated[
        float | None, Option(min=0, max=1, help="Pick the most precise threshold that has this recall.")
    ] = None,
    min_precision: Annotated[
        float | None, Option(min=0, max=1, help="Pick the threshold of most recall that has this precision.")
    ] = None,
    save: Annotated[bool, Option("--save", help="Store the picked or given threshold in the bundle.")] = False,
    reduce_labels: options.ReduceLabels = None,
    as_json: options.Json = False,
) -> None:
    """Measure the compiled engine with the metrics of its task.

    Example: deploykit eval val/ --min-recall 0.95 --save
    """
    from deploykit.api.evaluation import evaluate as measure

    result = measure(bundle_path(bundle), data, **keywords_of(context))
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        _print_report(result)
    if not save and (min_recall is not None or min_precision is not None):
        log.info("To store this threshold in the bundle, add --save.")
    raise Exit(1 if result.failed else 0)


def _print_report(result: "Evaluation") -> None:
    from deploykit.common.tasks.base import format_metric, title_of

    metrics = "  ".join(f"{title_of(name)} {format_metric(name, value)}" for name, value in result.metrics.items())
    at = "" if result.threshold is None else f", threshold {result.threshold:.6g}"
    print(f"{metrics or 'These labels give no metric.'}  ({result.count} inputs, {result.failed} failed{at})")
    if result.variants:
        print(f"Answered by {', '.join(f'{name}: {count}' for name, count in result.variants.items())}")
    if result.thresholds:
        rows = [["threshold", "precision", "recall", "F1"]]
        for row in result.thresholds:
            rows.append([f"{row['threshold']:.4g}", *(f"{row[name]:.1%}" for name in ("precision", "recall", "f1"))])
        print()
        print_table(rows, right_aligned=range(4))
    if result.classes:
        titles = [title_of(name) for name in result.classes[0].metrics]
        rows = [[*titles, "inputs", "class"]]
        for each in result.classes:
            values = [format_metric(name, value, 1) for name, value in each.metrics.items()]
            rows.append([*values, str(each.count), f"{each.label} [{each.index}]"])
        print()
        print_table(rows, right_aligned=range(len(titles) + 1))
    if result.confusions:
        rows = [[str(each.count), f"{each.label} taken for {each.predicted_label}"] for each in result.confusions]
        print()
        print_table(rows, right_aligned=[0])
