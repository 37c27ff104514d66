"""`deploykit train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deploykit.cli import options
from deploykit.common.host.memory import keep_freed_memory


def train(
    recipe: Annotated[str, Argument(help="A recipe file, or a shipped recipe.")],
    checkpoint: Annotated[list[str] | None, Option(metavar="FILE_OR_URL", help="Weights to start from.")] = None,
    data: Annotated[Path | None, Option(help="Inputs to train on.")] = None,
    val: Annotated[Path | None, Option(help="Inputs that choose the best checkpoint.")] = None,
    device: options.RecipeDevice = None,
    allow_pickle: options.AllowPickle = False,
    settings: options.Settings = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the run's last.pt.")] = False,
) -> None:
    """Fine-tune in float or with PACT.

    Prints the path of the best checkpoint.

    Example: deploykit train cifar10-resnet18-transfer --data cifar10:train

    On several devices: torchrun --nproc-per-node 2 -m deploykit train RECIPE
    """
    from deploykit.common.config.recipes import build_recipe

    flags = {"checkpoint": checkpoint, "data": data, "val": val, "device": device, "allow_pickle": allow_pickle or None}
    built = build_recipe(recipe, flags, settings or ())

    from deploykit.compiler.training.devices import respect_quota
    from deploykit.compiler.training.train import run_training

    keep_freed_memory()
    respect_quota()
    result = run_training(built, resume, usual_folder=Path("runs", Path(recipe).stem))
    if int(os.environ.get("RANK", "0")) == 0:  # under torchrun, the process that wrote it
        print(result.checkpoint)
