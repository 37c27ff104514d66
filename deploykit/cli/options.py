"""Options that several commands share. A command names one as in `bundle: options.Bundle = None`."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit, Option
from typer.core import TyperCommand

from deploykit.version import __version__

log = logging.getLogger(__name__)

Bundle = Annotated[Path | None, Option("--bundle", "-b", help="The bundle. Default: $DEPLOYKIT_BUNDLE, else ./bundle.")]
Runtime = Annotated[
    str, Option(help="auto, tensorrt, tensorrt-rtx, torch-tensorrt, torch, onnxruntime, openvino or torchscript.")
]
FrontEnd = Annotated[str, Option(help="auto, dali or cpu.")]
Device = Annotated[str, Option(help="auto, cpu or cuda:N.")]
RecipeDevice = Annotated[str | None, Option(help="auto (default), cpu or cuda:N.")]
Precision = Annotated[str, Option(help="auto (the fastest), int8, bfloat16, float16 or float32.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any recipe field.")]
AllowPickle = Annotated[
    bool, Option("--allow-pickle", help="Run the code in a checkpoint. Only for files that you trust.")
]
Threshold = Annotated[
    float | None, Option(min=0, max=1, help="The least score of a class or a box. Default: the bundle's, or 0.5.")
]
Keyframes = Annotated[
    bool, Option("--keyframes", help="Take a video's nearest keyframes in place of exact frames. Far quicker.")
]
Strict = Annotated[bool, Option("--strict", help="Exit 3 unless the accuracy gate's verdict is passed.")]
Baseline = Annotated[
    Path | None, Option(metavar="BUNDLE", help="The bundle in production, whose metrics must also be kept.")
]
Keep = Annotated[float | None, Option(help="The fraction of float's metrics to keep. Default: the bundle's.")]
ReduceLabels = Annotated[
    bool | None, Option("--reduce-labels/--no-reduce-labels", help="Masks count classes from 1, and 0 is void.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


class Command(TyperCommand):
    """Warns of an option that is given twice. Typer would keep only the last value and say nothing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            may_repeat = option.multiple or getattr(option, "is_flag", False)
            if count > 1 and not may_repeat:
                log.warning("%s was given %d times, and only the last one counts.", option.opts[0], count)
        return super().parse_args(ctx, args)


def bundle_path(option: Path | None) -> Path:
    """Returns the bundle that `--bundle` names, else the one that $DEPLOYKIT_BUNDLE names, else ./bundle."""
    return option or Path(os.environ.get("DEPLOYKIT_BUNDLE") or "bundle")


def keywords_of(context: Context) -> dict[str, Any]:
    """Returns a command's options for its function in the API, in which each is a keyword of the same name."""
    return {name: value for name, value in context.params.items() if name not in ("bundle", "data", "as_json")}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"deploykit {__version__}")
        raise Exit


def global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From a PyTorch vision checkpoint to a fast, checked deployment.

    Example: deploykit export --quant pact && deploykit predict video.mp4
    """
