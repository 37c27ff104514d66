"""`deploykit eval`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from deploykit.cli.opening import open_cascade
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
)
from deploykit.cli.output import print_table
from deploykit.errors import UsageError, writing

log = logging.getLogger(__name__)


def evaluate(
    data: Annotated[Path, typer.Argument(help="Class folders, a list of paths and labels, COCO JSON, .npz or HDF5.")],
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
    as_json: JsonOption = False,
) -> None:
    """Measure the compiled engine with the metrics of its task.

    Example: deploykit eval val/ --min-recall 0.95 --save
    """
    from deploykit.bundle.reader import Bundle
    from deploykit.bundle.writer import write_manifest
    from deploykit.checks.evaluation import class_names, decide_all, open_for_task, warn_of_doubtful_labels
    from deploykit.checks.evaluation_report import evaluation_report
    from deploykit.tasks.registry import with_threshold

    picks = min_recall is not None or min_precision is not None
    if picks and threshold is not None:
        raise UsageError("Give either --threshold, or --min-recall and --min-precision to pick one.")
    if save and not picks and threshold is None:
        raise UsageError("--save stores a threshold; give --threshold, --min-recall or --min-precision.")
    opened = Bundle.open(bundle_path(bundle)).with_threshold(threshold)
    task = opened.manifest.make_task()
    if picks:
        with_threshold(task)
    if confusions and task.label_kind != "class":
        raise UsageError(f"--confusions needs one class for each input, and the task is {task.name}; use --by-class.")
    dataset = open_for_task(data, opened.manifest)
    labels = dataset.labels
    if labels is None:
        raise UsageError(f"{data} has no labels; sort the files into class folders, or list them as `path label`.")

    cascade = open_cascade(opened.folder, runtime, frontend, device, precision, keyframes=keyframes)
    decisions, _, answered_by = decide_all(cascade, dataset)
    warn_of_doubtful_labels("The model", task, decisions, labels)
    if picks:
        picked = with_threshold(task).pick_threshold(decisions, labels, min_recall, min_precision)
        opened = opened.with_threshold(picked.threshold)
        task = opened.manifest.make_task()
    report = evaluation_report(task, decisions, labels, class_names(task, dataset), by_class, confusions)
    if len(cascade.variants) > 1:
        report["variants"] = {variant.name: answered_by[variant.name] for variant in cascade.manifest.variants}
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report)

    if save:
        with writing(opened.folder):
            write_manifest(opened.folder, opened.manifest)
        log.info(
            "Stored the threshold. The bundle's stored accuracy and its report still hold for the old one; to gate "
            "the engine at the new one, run `deploykit verify` on other labelled data."
        )
    elif picks:
        log.info("To store this threshold in the bundle, add --save.")
    raise typer.Exit(1 if report["failed"] else 0)


def _print_report(report: dict[str, Any]) -> None:
    from deploykit.tasks.base import title_of

    metrics = "  ".join(f"{title_of(name)} {value:.2%}" for name, value in report["metrics"].items())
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
            values = [f"{value:.1%}" for value in row["metrics"].values()]
            rows.append([*values, str(row["count"]), f"{row['label']} [{row['index']}]"])
        print()
        print_table(rows, right_aligned=range(len(titles) + 1))
    if report.get("confusions"):
        rows = [
            [str(row["count"]), f"{row['label']} taken for {row['predicted_label']}"] for row in report["confusions"]
        ]
        print()
        print_table(rows, right_aligned=[0])
