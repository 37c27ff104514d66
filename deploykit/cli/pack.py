"""`deploykit pack`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from deploykit.cli import options
from deploykit.cli.options import bundle_path
from deploykit.common.core.precision import Target


def pack(
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The bundle to write.")],
    bundle: options.Bundle = None,
    target: Annotated[Target | None, Option(help="Default: the target of the export.")] = None,
    precision: Annotated[str, Option(help="Keep only this one. Default: all that the target may choose.")] = "auto",
    opset: Annotated[int | None, Option(help="Convert the graphs to this opset, for an older ONNX Runtime.")] = None,
    as_json: options.Json = False,
) -> None:
    """Copy a bundle with only what one target runs.

    Example: deploykit pack -b bundle -o packed
    """
    from deploykit.api import packing

    packed = packing.pack(bundle_path(bundle), out, target=target, precision=precision, opset=opset)
    if as_json:
        print(json.dumps(packed.to_dict()))
