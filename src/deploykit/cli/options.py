"""Options that several commands share."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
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
