"""`deploykit verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from deploykit.cli.options import (
    BaselineOption,
    BundleOption,
    DeviceOption,
    JsonOption,
    KeepOption,
    StrictOption,
    bundle_path,
    keywords_of,
)
from deploykit.cli.output import printable
from deploykit.errors import GateError


def verify(
    context: typer.Context,
    data: Annotated[
        Path | None, typer.Argument(help="Your own inputs; with labels, the accuracy gate uses them.")
    ] = None,
    bundle: BundleOption = None,
    device: DeviceOption = "auto",
    strict: StrictOption = False,
    baseline: BaselineOption = None,
    answers: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="The labels from `review`.")] = None,
    keep: KeepOption = None,
    save: Annotated[
        bool, typer.Option("--save", help="Store the verdict in the bundle, and renew its report.")
    ] = False,
    pictures: Annotated[bool, typer.Option("--pictures", help="Show the changed inputs in that report.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check a bundle on this machine, stage by stage.

    Example: deploykit verify val/ -b bundle
    """
    from deploykit.api.verification import verify as check
    from deploykit.runtime.checks import stage_table
    from deploykit.runtime.checks.review import options_of

    result = check(bundle_path(bundle), data, **keywords_of(context))
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        for line in stage_table.lines(result.stages, result.stored):
            print(printable(line))
        if accuracy := result.accuracy:
            heading = "accuracy" if result.measured_accuracy else "accuracy (stored at export)"
            line = f"{heading}: {accuracy}: {result.outcome}"
            if result.outcome == "undecided":
                line += f": {accuracy.doubt_with(str(data or 'DATA'), options_of(bundle_path(bundle), answers, keep))}"
            print(printable(line))
        if result.lacks_float_graph:
            print("This bundle is packed, so the float graph's stages and the accuracy gate cannot run again.")
    if result.failure:
        raise GateError(result.failure)
