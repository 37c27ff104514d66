"""`deploykit predict`."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from typer import Argument, Context, Exit, Option

from deploykit.cli import options
from deploykit.cli.options import Command, bundle_path
from deploykit.cli.output import OutputFormat
from deploykit.cli.stdin import STDIN, listed_paths, piped, whole_input
from deploykit.common.host.locations import cache_dir
from deploykit.errors import BundleError, DeploykitError, UsageError
from deploykit.runtime.inference.streaming import AtRest
from deploykit.version import __version__

log = logging.getLogger(__name__)

_USUAL_TOPK = 5
_PREDICTOR_OPTIONS = ("runtime", "frontend", "device", "precision", "threshold", "keyframes", "classes")
_STREAM_FOLDERS = (Path("/dev"), Path("/dev/fd"))
_RAY_ADDRESS = re.compile(r"auto|local|ray://.+|[\w.\[\]:-]+:\d+")


class PredictCommand(Command):
    """Typer has no option whose value may be left out, so `--ray` by itself gets one here."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        completed = []
        for argument, following in zip_longest(args, args[1:], fillvalue=""):
            if argument == "--ray" and not _RAY_ADDRESS.fullmatch(following):
                completed.append("--ray=local")
            else:
                completed.append(argument)
        return super().parse_args(ctx, completed)


def predict(
    context: Context,
    inputs: Annotated[
        list[str] | None, Argument(metavar="INPUT...", help="Photos, videos and folders, or - for stdin.")
    ] = None,
    bundle: options.Bundle = None,
    topk: Annotated[int | None, Option(min=1, help="How many classes to give for each input. Default: 5.")] = None,
    runtime: options.Runtime = "auto",
    frontend: options.FrontEnd = "auto",
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    threshold: options.Threshold = None,
    keyframes: options.Keyframes = False,
    format: Annotated[OutputFormat | None, Option(help="How to print the results. Default: table.")] = None,
    window: Annotated[
        float | None, Option(metavar="SECONDS", help="Give a result for each such stretch of a video.")
    ] = None,
    every: Annotated[
        int | None, Option(min=1, metavar="N", help="Give a result for every Nth frame of a video.")
    ] = None,
    track: Annotated[bool, Option("--track", help="Give each box an id that lasts from frame to frame.")] = False,
    skip_still: Annotated[
        bool, Option("--skip-still", help="Reuse the last answer while the picture hardly changes.")
    ] = False,
    live: Annotated[bool, Option("--live", help="Drop the frames that the model has no time for.")] = False,
    classes: Annotated[str | None, Option(metavar="NAME,NAME", help="Show only these classes.")] = None,
    draw: Annotated[
        Path | None, Option(metavar="DIR", help="Write each input with its boxes or mask there; with --every, as MP4.")
    ] = None,
    masks: Annotated[Path | None, Option(metavar="DIR", help="Write a segmenter's masks there, as PNG.")] = None,
    from_list: Annotated[
        str | None, Option(metavar="FILE", help="A list of inputs, relative to the list; or - for stdin.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write JSON lines there, or embeddings or values to a .npy.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with an --output that was cut short.")] = False,
    ray: Annotated[
        str | None, Option(metavar="[ADDRESS]", help="Run on Ray: a cluster, or a new local instance.")
    ] = None,
) -> None:
    """Give the best classes, the boxes, the masks or the values for photos and videos.

    With no bundle at all, builds the default model once into the cache.

    Example: deploykit predict video.mp4 photos/ --topk 5
    """
    from deploykit.cli.predict_run import PredictRun
    from deploykit.common.bundle.reader import Bundle

    if not inputs and not from_list:
        raise UsageError("There is nothing to classify; name photos, videos or folders, or give --from-list.")
    if resume and output is None:
        raise UsageError("--resume needs --output FILE.")
    if ray and output is None:
        raise UsageError("--ray needs --output FILE.")
    if ray and (draw or masks):
        raise UsageError("--draw and --masks write on this machine; leave out --ray.")
    by_frame = bool(every or track or skip_still or live)
    if by_frame and (window is not None or keyframes):
        raise UsageError(
            "--every, --track, --skip-still and --live go frame by frame; leave out --window and --keyframes."
        )
    if output and (by_frame or window is not None or format not in (None, "jsonl")):
        raise UsageError(
            "--output writes one JSON line for each input; with --every, --window or --format, redirect stdout, "
            "as in `--format jsonl > FILE`."
        )
    if output:
        _check_output(output)
    is_piped_list = from_list == STDIN
    if (inputs or []).count(STDIN) + is_piped_list > 1:
        raise UsageError("stdin can be read only once; give `-` once, as an input or to --from-list.")
    if STDIN in (inputs or []) and (output or (draw and not by_frame)):
        raise UsageError(
            "--output, and --draw without --every, read an input by its name and take no `-`; save it to a file."
        )

    opened = Bundle.open(_bundle_or_default(bundle)).with_threshold(threshold).with_keyframes(keyframes)
    manifest, task = opened.manifest, opened.manifest.make_task()
    clips = manifest.input.frames is not None
    if topk and task.topk_warning:
        log.warning(task.topk_warning)
    frames = pictures = None
    if by_frame:
        from deploykit.runtime.inference.frame_run import FrameOptions

        frames = FrameOptions(every or 1, track, skip_still, live)
        frames.check(manifest)
    if draw or masks:
        from deploykit.cli.pictures import PictureWriter

        pictures = PictureWriter(manifest, draw, masks, inputs or [])
    empty_folders: list[str] = []
    files: Iterable[str | bytes | BinaryIO] = _files(inputs or [], clips, by_frame or window is not None, empty_folders)
    if is_piped_list:
        files = chain(files, listed_paths())
    elif from_list:
        files = chain(files, _listed(Path(from_list), clips))
    if pictures and not is_piped_list and not output:
        files = list(files)
        pictures.expect((file for file in files if isinstance(file, str)), as_videos=by_frame)
    choices = {name: context.params[name] for name in _PREDICTOR_OPTIONS}
    run = PredictRun(opened, choices, topk or _USUAL_TOPK, window, frames, pictures, resume, ray)
    with closing(pictures) if pictures else nullcontext():
        if output is None:
            failed = run.to_stdout(files if is_piped_list else AtRest(files), format or "table")
        elif output.suffix.lower() == ".npy":
            failed = run.to_array([str(file) for file in files], output)
        else:
            failed = run.to_file([str(file) for file in files], output)
    if empty_folders:
        raise _nothing_found(empty_folders)
    raise Exit(1 if failed else 0)


def _bundle_or_default(option: Path | None) -> Path:
    """Returns the bundle that is named or lies here. Else it is the default one, which is built once into the cache."""
    if option or os.environ.get("DEPLOYKIT_BUNDLE") or bundle_path(None).exists():
        return bundle_path(option)
    from filelock import FileLock

    path = cache_dir() / "bundles" / f"default-{__version__}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        with FileLock(f"{path}.lock"):
            if not path.exists():  # another process may have built it while this one waited
                _build_default(path)
    return path


def _build_default(path: Path) -> None:
    log.info("There is no bundle here, so the default model is built once into %s.", path)
    try:
        from deploykit.api.export import export
    except ImportError as error:
        raise BundleError(f"Building needs {error.name}, which is not installed; give -b BUNDLE.") from error
    export(recipe="resnet50-int8", out=path)


def _nothing_found(folders: list[str]) -> DeploykitError:
    from deploykit.common.bundle.manifest import MANIFEST_FILE

    for folder in folders:
        if Path(folder, MANIFEST_FILE).exists():
            return DeploykitError(f"There are no photos or videos in {folder}; if it is the bundle, give -b {folder}.")
    return DeploykitError(f"There are no photos or videos in {', '.join(folders)}.")


def _check_output(output: Path) -> None:
    is_special = output.exists() and not output.is_file()
    names_a_stream = output.parent in _STREAM_FOLDERS  # /dev/stdout passes for a file when stdout is redirected
    if is_special or names_a_stream:
        raise UsageError(
            f"--output needs a regular file, to keep a record and a lock beside it, and {output} is not one; "
            "name a file, or leave out --output, --resume and --ray, and redirect the output of --format jsonl."
        )
    if output.suffix.lower() == ".csv":
        log.warning("%s will hold JSON lines, not CSV; for CSV, replace --output with `--format csv > FILE`.", output)


def _listed(path: Path, clips: bool) -> list[str]:
    from deploykit.common.datasets.kinds.classes import OneClass

    files = OneClass().read_list(path, None, clips)[0]
    if not files:
        raise UsageError(f"{path} lists no photos or videos.")
    return [str(file) for file in files]


def _files(
    inputs: list[str], clips: bool, as_stream: bool, empty_folders: list[str]
) -> Iterator[str | bytes | BinaryIO]:
    """Yields the inputs, with each folder replaced by its files, and `-` by stdin.

    Only an argument means stdin: in a list or a folder, `-` is a file. A folder that has none joins `empty_folders`.
    """
    from deploykit.common.datasets.folders import walk

    for name in inputs:
        if name == STDIN:
            yield piped() if as_stream else whole_input()
        elif not name or not Path(name).is_dir():
            yield name
        else:
            files = map(str, walk(Path(name), clips))
            if first := next(files, None):
                yield first
                yield from files
            else:
                empty_folders.append(name)
