"""`deploykit predict`."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deploykit.cli.options import (
    LOCAL_BUNDLE,
    BundleOption,
    DeviceOption,
    FrontEndOption,
    PrecisionOption,
    RuntimeOption,
    named_bundle,
    open_predictor,
)
from deploykit.cli.output import Format, ResultWriter
from deploykit.errors import BundleError, DeploykitError, InputError

if TYPE_CHECKING:
    from deploykit.predictor import Predictor, Result

log = logging.getLogger(__name__)

_NO_MOTION = (
    "This is an image model: for a video it averages object classes over frames and sees no motion. "
    "For actions, export with --recipe kinetics400-tsm-resnet50."
)
_STILL = "This model takes clips, so a photo is classified as a clip in which nothing moves."


def predict(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Photos, videos and folders.")],
    bundle: BundleOption = None,
    topk: Annotated[int, typer.Option(min=1, help="How many classes to give for each input.")] = 5,
    runtime: RuntimeOption = "auto",
    frontend: FrontEndOption = "auto",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    format: Annotated[Format, typer.Option(help="How to print the results.")] = Format.table,
    window: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Give a result for each such stretch of a video.")
    ] = None,
) -> None:
    """Give the best classes for photos and videos.

    With no bundle at all, builds the default model once into the cache.

    Example: deploykit predict video.mp4 photos/ --topk 5
    """
    path = named_bundle(bundle) or (LOCAL_BUNDLE if LOCAL_BUNDLE.exists() else _default_bundle())
    failed = noted = False
    with open_predictor(path, runtime, frontend, device, precision) as predictor:
        writer = ResultWriter(format, timeline=window is not None)
        empty_folders: list[str] = []
        files = _files(inputs, empty_folders)
        for outcome in (
            predictor.predict_many(files, topk) if window is None else _timelines(predictor, files, window, topk)
        ):
            if isinstance(outcome, InputError):
                failed = True
            elif bool(outcome.frames) != bool(predictor.clip_frames) and not noted:
                noted = True
                log.info(_NO_MOTION if outcome.frames else _STILL)
            writer.write(outcome)
    if empty_folders:
        raise DeploykitError(f"There are no photos or videos in {', '.join(empty_folders)}.")
    raise typer.Exit(int(failed))


def _timelines(
    predictor: "Predictor", files: Iterable[str | Path], window: float, topk: int
) -> Iterator["Result | InputError"]:
    for file in files:
        try:
            yield from predictor.predict_timeline(file, window, topk)
        except InputError as error:
            yield error


def _files(inputs: list[str], empty_folders: list[str]) -> Iterator[str | Path]:
    from deploykit.datasets.folders import walk

    for name in inputs:
        if not name or not Path(name).is_dir():
            yield name
            continue
        files = walk(Path(name))
        if first := next(files, None):
            yield first
            yield from files
        else:
            empty_folders.append(name)


def _default_bundle() -> Path:
    from filelock import FileLock

    from deploykit.bundle.reader import Bundle
    from deploykit.locations import cache_dir
    from deploykit.version import __version__

    path = cache_dir() / "bundles" / f"default-{__version__}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        with FileLock(f"{path}.lock"):
            if not path.exists():
                log.info("There is no bundle here, so the default model is built once into %s.", path)
                try:
                    from deploykit.exporting import export
                except ImportError as error:
                    raise BundleError(
                        f"Building needs {error.name}, which is not installed; give -b BUNDLE."
                    ) from error
                export(recipe="resnet50-int8", out=path)
    return Bundle.open(path).folder
