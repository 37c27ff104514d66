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
    dataset = open_dataset(data, manifest.classes, clips=manifest.input.frames is not None) if data else None
    result = verification.verify(opened, dataset, device)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        print(*map(printable, stage_table.lines(result.rows, result.stored)), sep="\n")
        if accuracy := result.accuracy or result.stored_accuracy:
            heading = "accuracy" if result.accuracy else "accuracy (stored at export)"
            doubt = f": {accuracy.doubt}" if result.outcome == "undecided" else ""
            print(f"{heading}: {accuracy}: {result.outcome}{doubt}")
    if broken := next((check for check in result.rows if check.verdict == "fail"), None):
        raise GateError(failure(broken))
    if result.accuracy and not result.passed:
        raise GateError(f"The accuracy gate failed: the engine {result.accuracy.gate}; export again with this --val.")
