"""`deploykit eval`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from deploykit.cli.options import (
    BundleOption,
    DeviceOption,
    FrontEndOption,
    JsonOption,
    KeyframesOption,
    PrecisionOption,
    RuntimeOption,
    ThresholdOption,
    bundle_path,
    keywords_of,
)
from deploykit.cli.output import print_table

log = logging.getLogger(__name__)


def evaluate(
    context: typer.Context,
    data: Annotated[
        Path, typer.Argument(help="Class folders, a list, COCO JSON, VOC, YOLO, images with masks, .npz or HDF5.")
    ],
    bundle: BundleOption = None,
    runtime: RuntimeOption = "auto",
    frontend: FrontEndOption = "auto",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    by_class: Annotated[bool, typer.Option("--by-class", help="Also give each class, worst first.")] = False,
    confusions: Annotated[int, typer.Option(min=0, metavar="N", help="Also give the N commonest confusions.")] = 0,
    threshold: ThresholdOption = None,
    keyframes: KeyframesOption = False,
    min_recall: Annotated[
        float | None, typer.Option(min=0, max=1, help="Pick the most precise threshold that has this recall.")
    ] = None,
    min_precision: Annotated[
        float | None, typer.Option(min=0, max=1, help="Pick the threshold of most recall that has this precision.")
    ] = None,
    save: Annotated[bool, typer.Option("--save", help="Store the picked or given threshold in the bundle.")] = False,
    reduce_labels: Annotated[
        bool | None,
        typer.Option("--reduce-labels/--no-reduce-labels", help="Masks count classes from 1, and 0 is void."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the compiled engine with the metrics of its task.

    Example: deploykit eval val/ --min-recall 0.95 --save
    """
    from deploykit.api.evaluation import evaluate as measure

    result = measure(bundle_path(bundle), data, **keywords_of(context))
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        _print_report(result.to_dict())
    if not save and (min_recall is not None or min_precision is not None):
        log.info("To store this threshold in the bundle, add --save.")
    raise typer.Exit(1 if result.failed else 0)


def _print_report(report: dict[str, Any]) -> None:
    from deploykit.common.tasks.base import format_metric, title_of

    metrics = "  ".join(f"{title_of(name)} {format_metric(name, value)}" for name, value in report["metrics"].items())
    at = f", threshold {report['threshold']:.6g}" if "threshold" in report else ""
    print(f"{metrics or 'These labels give no metric.'}  ({report['count']} inputs, {report['failed']} failed{at})")
    if "variants" in report:
        print(f"Answered by {', '.join(f'{name}: {count}' for name, count in report['variants'].items())}")
    if "thresholds" in report:
        rows = [["threshold", "precision", "recall", "F1"]]
        for row in report["thresholds"]:
            rows.append([f"{row['threshold']:.4g}", *(f"{row[name]:.1%}" for name in ("precision", "recall", "f1"))])
        print()
        print_table(rows, right_aligned=range(4))
    if report.get("classes"):
        titles = [title_of(name) for name in report["classes"][0]["metrics"]]
        rows = [[*titles, "inputs", "class"]]
        for row in report["classes"]:
            values = [format_metric(name, value, 1) for name, value in row["metrics"].items()]
            rows.append([*values, str(row["count"]), f"{row['label']} [{row['index']}]"])
        print()
        print_table(rows, right_aligned=range(len(titles) + 1))
    if report.get("confusions"):
        rows = [
            [str(row["count"]), f"{row['label']} taken for {row['predicted_label']}"] for row in report["confusions"]
        ]
        print()
        print_table(rows, right_aligned=[0])
