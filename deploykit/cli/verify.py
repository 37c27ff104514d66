"""`deploykit verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from deploykit.cli.options import BaselineOption, BundleOption, DeviceOption, JsonOption, StrictOption, bundle_path
from deploykit.cli.output import printable
from deploykit.errors import GateError


def verify(
    data: Annotated[
        Path | None, typer.Argument(help="Your own inputs; with labels, the accuracy gate uses them.")
    ] = None,
    bundle: BundleOption = None,
    device: DeviceOption = "auto",
    strict: StrictOption = False,
    baseline: BaselineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a bundle on this machine, stage by stage.

    Example: deploykit verify val/ -b bundle
    """
    from deploykit.bundle.reader import Bundle
    from deploykit.checks import stage_table, verification
    from deploykit.checks.evaluation import open_for_task
    from deploykit.runtimes.parity import failure

    opened = Bundle.open(bundle_path(bundle))
    dataset = open_for_task(data, opened.manifest) if data else None
    result = verification.verify(opened, dataset, device, baseline)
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
    if strict and result.outcome != "passed":
        raise GateError(f"With --strict the verdict must be passed, and it is {result.outcome}; verify with more data.")
