"""`deploykit regress`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deploykit.cli import options
from deploykit.common.host.textfiles import printable
from deploykit.errors import DeploykitError, GateError


def regress(
    cases: Annotated[Path, Argument(metavar="LIST", help="A file of `top1 name recipe checkpoint` lines.")],
    val: Annotated[Path | None, Option(help="Labelled inputs, in place of each recipe's `val`.")] = None,
    tolerance: Annotated[float, Option(min=0, help="How far top-1 may be off, either way.")] = 0.001,
    device: options.RecipeDevice = None,
    allow_pickle: options.AllowPickle = False,
    settings: options.Settings = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each line.")] = False,
) -> None:
    """Check a list of models against their known top-1.

    Example: deploykit regress models.txt --val val/
    """
    from deploykit.compiler.export.regression import read_cases, run_cases

    flags = {"val": val, "device": device, "allow_pickle": allow_pickle or None}
    statuses = []
    for verdict in run_cases(read_cases(cases), tolerance, flags, settings or ()):
        statuses.append(verdict.status)
        if as_json:
            print(json.dumps(asdict(verdict)), flush=True)
        else:
            detail = verdict.error or f"top-1 {verdict.top1:.4f}, expected {verdict.expected:.4f}"
            print(printable(f"{verdict.status:<7}{verdict.name}: {detail}"), flush=True)
    if "off" in statuses:
        raise GateError(f"Top-1 is off by more than {tolerance} for {statuses.count('off')} of {len(statuses)} models.")
    if "failed" in statuses:
        raise DeploykitError(f"{statuses.count('failed')} of {len(statuses)} models could not be measured.")
