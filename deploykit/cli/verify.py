"""`deploykit verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from deploykit.cli.options import BundleOption, DeviceOption, JsonOption, bundle_path
from deploykit.cli.output import printable
from deploykit.errors import GateError


def verify(
    data: Annotated[
        Path | None, typer.Argument(help="Your own inputs; with labels, the accuracy gate uses them.")
    ] = None,
    bundle: BundleOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Check a bundle on this machine, stage by stage.

    Example: deploykit verify val/ -b bundle
    """
    from deploykit.bundle.reader import Bundle
    from deploykit.checks import stage_table, verification
    from deploykit.datasets.dataset import open_dataset
    from deploykit.runtimes.parity import failure

    opened = Bundle.open(bundle_path(bundle))
    manifest = opened.manifest
    dataset = None
    if data:
        dataset = open_dataset(data, manifest.classes, clips=manifest.input.frames is not None)
    result = verification.verify(opened, dataset, device)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        for line in stage_table.lines(result.rows, result.stored):
            print(printable(line))
        accuracy = result.accuracy or result.stored_accuracy
        if accuracy:
            heading = "accuracy" if result.accuracy else "accuracy (stored at export)"
            line = f"{heading}: {accuracy}: {result.outcome}"
            if result.outcome == "undecided":
                line += f": {accuracy.doubt}"
            print(line)

    for check in result.rows:
        if check.verdict == "fail":
            raise GateError(failure(check))
    if result.accuracy and not result.passed:
        raise GateError(f"The accuracy gate failed: the engine {result.accuracy.gate}; export again with this --val.")
