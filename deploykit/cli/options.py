"""Options that several commands share."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from deploykit.errors import UsageError

if TYPE_CHECKING:
    from deploykit.inference.cascade import Cascade
    from deploykit.predictor import Predictor

log = logging.getLogger(__name__)

BundleOption = Annotated[
    Path | None, typer.Option("--bundle", "-b", help="The bundle. Default: $DEPLOYKIT_BUNDLE, else ./bundle.")
]
RuntimeOption = Annotated[
    str, typer.Option(help="auto, tensorrt, tensorrt-rtx, torch-tensorrt, onnxruntime, openvino or torchscript.")
]
FrontEndOption = Annotated[str, typer.Option(help="auto, dali or cpu.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu or cuda:N.")]
PrecisionOption = Annotated[str, typer.Option(help="auto (the bundle's fastest), float32, float16 or int8.")]
SettingsOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any recipe field.")]
AllowPickleOption = Annotated[
    bool, typer.Option("--allow-pickle", help="Run the code in a checkpoint. Only for files that you trust.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

LOCAL_BUNDLE = Path("bundle")


class Command(TyperCommand):
    """Typer keeps only the last value of an option that is given twice, and says nothing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                if (self.name, option.name) == ("serve", "bundle"):
                    raise UsageError("serve takes one bundle; start a server for each, on its own --port.")
                log.warning("%s was given %d times, and only the last one counts.", option.opts[0], count)
        return super().parse_args(ctx, args)


def named_bundle(option: Path | None) -> Path | None:
    from_environment = os.environ.get("DEPLOYKIT_BUNDLE")
    return option or (Path(from_environment) if from_environment else None)


def bundle_path(option: Path | None) -> Path:
    return named_bundle(option) or LOCAL_BUNDLE


def open_predictor(bundle: Path, runtime: str, frontend: str, device: str, precision: str) -> "Predictor":
    """Also says what will answer."""
    from deploykit.predictor import Predictor

    predictor = Predictor(bundle, runtime=runtime, frontend=frontend, device=device, precision=precision)
    announce(predictor.model, predictor.precision, predictor.runtime, predictor.device, predictor.frontend, bundle)
    return predictor


def announce(model: str, precision: str, runtime: str, device: str, frontend: str, bundle: Path) -> None:
    log.info("%s in %s on %s (%s), %s front end, from %s", model, precision, runtime, device, frontend, bundle)


def open_cascade(path: Path, runtime: str, frontend: str, device: str, precision: str) -> "Cascade":
    """Like `open_predictor`, for the commands that put their own threads on a bundle."""
    from deploykit.bundle.reader import Bundle
    from deploykit.core.limits import Limits
    from deploykit.inference.cascade import Cascade

    cascade = Cascade.open(Bundle.open(path), runtime, frontend, device, precision, Limits())
    engine = cascade.engine
    announce(
        cascade.manifest.model.name, engine.precision, engine.name, str(engine.device), cascade.frontend.name, path
    )
    return cascade
