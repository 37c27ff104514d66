"""`deploykit triton`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from deploykit.cli import options
from deploykit.cli.options import bundle_path
from deploykit.cli.output import print_text


def triton(
    bundle: options.Bundle = None,
    out: Annotated[Path, Option("--out", "-o", help="The model repository to write into.")] = Path("model_repository"),
    name: Annotated[str, Option(help="Of the ensemble, which clients call.")] = "model",
    target: Annotated[Literal["cpu", "gpu"], Option(help="Where Triton will run it.")] = "gpu",
) -> None:
    """Write a Triton model repository.

    It holds a DALI pipeline, the network, and an ensemble of the two.

    Example: deploykit triton -o model_repository --name flowers
    """
    from deploykit.common.bundle.reader import Bundle
    from deploykit.runtime.triton.repository import write_repository

    for model in write_repository(Bundle.open(bundle_path(bundle)), out, name, target == "gpu"):
        print_text(out / model)
