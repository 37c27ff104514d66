"""`deploykit eval`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deploykit.cli.opening import open_cascade
from deploykit.cli.options import (
    BundleOption,
    DeviceOption,
    FrontEndOption,
    JsonOption,
    PrecisionOption,
    RuntimeOption,
    bundle_path,
)
from deploykit.cli.output import print_table
from deploykit.errors import UsageError

if TYPE_CHECKING:
    from deploykit.tasks.base import Task


def evaluate(
    data: Annotated[Path, typer.Argument(help="Class folders, a list of `path label` lines, or an .npz or HDF5 file.")],
    bundle: BundleOption = None,
    runtime: RuntimeOption = "auto",
    frontend: FrontEndOption = "auto",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    by_class: Annotated[bool, typer.Option("--by-class", help="Also give each class, worst first.")] = False,
    confusions: Annotated[int, typer.Option(min=0, metavar="N", help="Also give the N commonest confusions.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Measure top-1 and top-5 of the compiled engine.

    Example: deploykit eval val/ --json
    """
    from deploykit.bundle.reader import Bundle
    from deploykit.checks.evaluation import decide_all, warn_of_doubtful_labels
    from deploykit.datasets.dataset import open_dataset
    from deploykit.tasks import evaluation

    path = bundle_path(bundle)
    manifest = Bundle.open(path).manifest
    dataset = open_dataset(data, manifest.classes, clips=manifest.input.frames is not None)
    labels = dataset.labels
    if labels is None:
        raise UsageError(f"{data} has no labels; sort the files into class folders, or list them as `path label`.")
    cascade = open_cascade(path, runtime, frontend, device, precision)
    task = cascade.task
    decisions = decide_all(cascade, dataset)
    warn_of_doubtful_labels("The model", task, decisions, labels)

    result = evaluation.evaluate(task, decisions, labels)
    report = result.to_dict()
    if by_class:
        each_class = evaluation.evaluate_each_class(task, decisions, labels)
        report["classes"] = [
            {"index": index, "label": task.describe_label(index), **own.to_dict()} for index, own in each_class.items()
        ]
    if confusions:
        report["confusions"] = _commonest_confusions(task, decisions, labels, confusions)
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report)
    raise typer.Exit(1 if result.failed else 0)


def _commonest_confusions(task: "Task", decisions: list[Any], labels: list[int], count: int) -> list[dict[str, object]]:
    from deploykit.tasks.classification import confusions

    return [
        {
            "index": true,
            "label": task.describe_label(true),
            "predicted_index": predicted,
            "predicted_label": task.describe_label(predicted),
            "count": times,
        }
        for (true, predicted), times in confusions(decisions, labels).most_common(count)
    ]


def _print_report(report: dict[str, Any]) -> None:
    from deploykit.tasks.base import METRIC_TITLES

    metrics = "  ".join(f"{METRIC_TITLES[name]} {value:.2%}" for name, value in report["metrics"].items())
    print(f"{metrics}  ({report['count']} inputs, {report['failed']} failed)")
    if "classes" in report:
        titles = [METRIC_TITLES[name] for name in report["metrics"]]
        rows = [[*titles, "inputs", "class"]]
        for row in report["classes"]:
            values = [f"{value:.1%}" for value in row["metrics"].values()]
            rows.append([*values, str(row["count"]), f"{row['label']} [{row['index']}]"])
        print()
        print_table(rows, right_aligned=range(len(titles) + 1))
    if "confusions" in report:
        rows = [
            [str(row["count"]), f"{row['label']} taken for {row['predicted_label']}"] for row in report["confusions"]
        ]
        print()
        print_table(rows, right_aligned=[0])
