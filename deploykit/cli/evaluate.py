"""`deploykit eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from deploykit.cli.options import (
    BundleOption,
    DeviceOption,
    FrontEndOption,
    JsonOption,
    PrecisionOption,
    RuntimeOption,
    bundle_path,
    open_predictor,
)
from deploykit.cli.output import printable
from deploykit.errors import UsageError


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
    from deploykit.checks import evaluation
    from deploykit.datasets.dataset import open_dataset

    path = bundle_path(bundle)
    manifest = Bundle.open(path).manifest
    dataset = open_dataset(data, manifest.classes, clips=manifest.input.frames is not None)
    if (labels := dataset.labels) is None:
        raise UsageError(f"{data} has no labels; sort the files into class folders, or list them as `path label`.")
    with open_predictor(path, runtime, frontend, device, precision) as predictor:
        rankings, names = evaluation.rank(predictor.predict_many, dataset, predictor.precision), predictor.labels
    evaluation.warn_of_doubtful_labels("The model", rankings, labels, len(names))
    result = evaluation.score(rankings, labels)
    report = asdict(result)
    lines = [f"top-1 {result.top1:.2%}  top-5 {result.top5:.2%}  ({result.count} inputs, {result.failed} failed)"]
    if by_class:
        scores = evaluation.by_class(rankings, labels).items()
        report["classes"] = [{"index": index, "label": names[index], **asdict(own)} for index, own in scores]
        lines += ["", "  top-1    top-5  inputs  class"]
        lines += [f"{own.top1:7.1%}  {own.top5:7.1%}  {own.count:6}  {names[index]} [{index}]" for index, own in scores]
    if confusions:
        pairs = evaluation.confusions(rankings, labels).most_common(confusions)
        report["confusions"] = [
            {
                "index": true,
                "label": names[true],
                "predicted_index": taken,
                "predicted_label": names[taken],
                "count": count,
            }
            for (true, taken), count in pairs
        ]
        lines += ["", *(f"{count:6}  {names[true]} taken for {names[taken]}" for (true, taken), count in pairs)]
    print(json.dumps(report) if as_json else "\n".join(map(printable, lines)))
    raise typer.Exit(int(result.failed > 0))
