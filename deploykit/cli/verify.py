"""`deploykit verify`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from deploykit.cli import options
from deploykit.cli.options import bundle_path, keywords_of
from deploykit.cli.output import print_text
from deploykit.errors import GateError


def verify(
    context: Context,
    data: Annotated[Path | None, Argument(help="Your own inputs; with labels, the accuracy gate uses them.")] = None,
    bundle: options.Bundle = None,
    device: options.Device = "auto",
    strict: options.Strict = False,
    baseline: options.Baseline = None,
    answers: Annotated[Path | None, Option(metavar="FILE.csv", help="The labels from `review`.")] = None,
    keep: options.Keep = None,
    save: Annotated[bool, Option("--save", help="Store the verdict in the bundle, and renew its report.")] = False,
    pictures: Annotated[bool, Option("--pictures", help="Show the changed inputs in that report.")] = False,
    as_json: options.Json = False,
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
        print_text(*stage_table.lines(result.stages, result.stored))
        if accuracy := result.accuracy:
            heading = "accuracy" if result.measured_accuracy else "accuracy (stored at export)"
            line = f"{heading}: {accuracy}: {result.outcome}"
            if result.outcome == "undecided":
                line += f": {accuracy.doubt_with(str(data or 'DATA'), options_of(bundle_path(bundle), answers, keep))}"
            print_text(line)
        if result.lacks_float_graph:
            print("This bundle is packed, so the float graph's stages and the accuracy gate cannot run again.")
    if result.failure:
        raise GateError(result.failure)
