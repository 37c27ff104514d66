"""`deploykit predict`."""

import logging
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deploykit.api.opening import open_predictor
from deploykit.cli.default_bundle import default_bundle
from deploykit.cli.options import (
    LOCAL_BUNDLE,
    BundleOption,
    Command,
    DeviceOption,
    FrontEndOption,
    KeyframesOption,
    PrecisionOption,
    RuntimeOption,
    ThresholdOption,
    named_bundle,
)
from deploykit.cli.output import OutputFormat, ResultWriter
from deploykit.cli.stdin import STDIN, listed_paths, piped, whole_input
from deploykit.errors import DeploykitError, InputError, UsageError
from deploykit.inference.streaming import AtRest
from deploykit.results import Result

if TYPE_CHECKING:
    from deploykit.cli.pictures import PictureWriter
    from deploykit.predictor import Predictor

log = logging.getLogger(__name__)

_USUAL_TOPK = 5
_NO_MOTION = (
    "This is an image model: for a video it averages object classes over frames and sees no motion. "
    "For actions, export with --recipe kinetics400-tsm-resnet50."
)
_STILL = "This model takes clips, so a photo is classified as a clip in which nothing moves."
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
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="INPUT...", help="Photos, videos and folders, or - for stdin.")
    ] = None,
    bundle: BundleOption = None,
    topk: Annotated[
        int | None, typer.Option(min=1, help="How many classes to give for each input. Default: 5.")
    ] = None,
    runtime: RuntimeOption = "auto",
    frontend: FrontEndOption = "auto",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    threshold: ThresholdOption = None,
    keyframes: KeyframesOption = False,
    format: Annotated[OutputFormat | None, typer.Option(help="How to print the results. Default: table.")] = None,
    window: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Give a result for each such stretch of a video.")
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each input with its boxes or mask there.")
    ] = None,
    masks: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a segmenter's masks there, as PNG.")] = None,
    from_list: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A list of inputs, relative to the list; or - for stdin.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write JSON lines there, or embeddings to a .npy.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with an --output that was cut short.")] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on Ray: a cluster, or a new local instance.")
    ] = None,
) -> None:
    """Give the best classes, the boxes or the masks for photos and videos.

    With no bundle at all, builds the default model once into the cache.

    Example: deploykit predict video.mp4 photos/ --topk 5
    """
    from deploykit.bundle.reader import Bundle

    if not inputs and not from_list:
        raise UsageError("There is nothing to classify; name photos, videos or folders, or give --from-list.")
    if resume and output is None:
        raise UsageError("--resume needs --output FILE.")
    if ray and output is None:
        raise UsageError("--ray needs --output FILE.")
    if ray and (draw or masks):
        raise UsageError("--draw and --masks write on this machine; leave out --ray.")
    if output and (window is not None or format not in (None, OutputFormat.jsonl)):
        raise UsageError("--output writes one JSON line for each input; with --window or --format, redirect stdout.")
    if output:
        _check_output(output)
    is_piped_list = str(from_list) == STDIN
    if (inputs or []).count(STDIN) + is_piped_list > 1:
        raise UsageError("stdin can be read only once; give `-` once, as an input or to --from-list.")
    if STDIN in (inputs or []) and (output or draw):
        raise UsageError("--output and --draw read each input by its name, so they take no `-`; save it to a file.")

    path = _chosen_bundle(bundle)
    manifest = Bundle.open(path).with_threshold(threshold).with_keyframes(keyframes).manifest
    clips = manifest.input.frames is not None
    vector_size = manifest.outputs[0].shape[0] if manifest.task == "embedding" else 0
    has_boxes = manifest.task == "detection"
    if topk and has_boxes:
        log.warning("--topk counts classes, and does not apply to boxes; --threshold chooses those.")
    topk = topk or _USUAL_TOPK
    pictures = None
    if draw or masks:
        from deploykit.cli.pictures import PictureWriter

        pictures = PictureWriter(manifest, draw, masks, inputs or [])
    empty_folders: list[str] = []
    files = _files(inputs or [], clips, empty_folders)
    if is_piped_list:
        files = chain(files, listed_paths())
    elif from_list:
        files = chain(files, _listed(from_list, clips))
    options = {
        "runtime": runtime,
        "frontend": frontend,
        "device": device,
        "precision": precision,
        "threshold": threshold,
        "keyframes": keyframes,
    }
    wants_array = output is not None and output.suffix.lower() == ".npy"
    if wants_array and not vector_size:
        log.warning("%s will hold JSON lines, since only a model that gives embeddings fills an array.", output)
    if output and wants_array and vector_size:
        failed = _to_array(path, [str(file) for file in files], options, output, resume, ray, vector_size)
    elif output:
        failed = _to_file(path, [str(file) for file in files], options, topk, output, resume, ray, pictures)
    else:
        has_variants = len(manifest.variants) > 1
        make_writer = partial(
            ResultWriter, format or OutputFormat.table, window is not None, vector_size, has_variants, has_boxes
        )
        failed = _to_stdout(
            path, files if is_piped_list else AtRest(files), options, topk, window, make_writer, pictures
        )
    if empty_folders:
        raise DeploykitError(f"There are no photos or videos in {', '.join(empty_folders)}.")
    raise typer.Exit(1 if failed else 0)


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


def _chosen_bundle(option: Path | None) -> Path:
    named = named_bundle(option)
    if named:
        return named
    if LOCAL_BUNDLE.exists():
        return LOCAL_BUNDLE
    return default_bundle()


def _to_stdout(
    path: Path,
    files: Iterable[str | Path],
    options: dict[str, Any],
    topk: int,
    window: float | None,
    make_writer: Callable[[], ResultWriter],
    pictures: "PictureWriter | None",
) -> bool:
    """Prints the results, and returns whether any input failed."""
    failed = False
    with (
        open_predictor(path, **options) as predictor,
        closing(make_writer()) as writer,
    ):
        for outcome in _outcomes(predictor, files, topk, window, pictures):
            if isinstance(outcome, InputError):
                failed = True
            writer.write(outcome)
    return failed


def _to_file(
    path: Path,
    names: list[str],
    options: dict[str, Any],
    topk: int,
    output: Path,
    resume: bool,
    ray: str | None,
    pictures: "PictureWriter | None" = None,
) -> bool:
    """Writes the results to `output`, and returns whether any input failed, in this run or before it."""
    from deploykit.bulk.journal import JobRecord, open_journal
    from deploykit.bulk.ray_job import predict_on_ray
    from deploykit.bundle.graphs import sha256_of
    from deploykit.bundle.manifest import MANIFEST_FILE
    from deploykit.bundle.reader import Bundle
    from deploykit.host.progress import track

    def predict_here(rest: list[str]) -> Generator[dict[str, object], None, None]:
        with open_predictor(path, **options) as predictor:
            journal.record_precision(predictor.precision)
            for outcome in _outcomes(predictor, AtRest(rest), topk, None, pictures):
                yield outcome.to_dict()

    bundle = Bundle.open(path)
    job = JobRecord(manifest_sha256=sha256_of(path / MANIFEST_FILE), precision=options["precision"], topk=topk)
    if options["threshold"] is not None:
        job = job.model_copy(update={"format_version": 2, "threshold": options["threshold"]})
    if options["keyframes"]:
        job = job.model_copy(update={"format_version": 2, "keyframes": True})
    with open_journal(output, names, job, resume) as journal:
        if journal.done:
            log.info("%d of %d inputs are done already.", journal.done, len(names))
        rest = names[journal.done :]
        if pictures:
            for name in names[: journal.done]:
                pictures.stem_of(name)  # so that the rest get the names of an unbroken run
        if rest:
            if ray:
                lines = predict_on_ray(bundle, rest, ray, options, topk, journal.record_precision)
            else:
                lines = predict_here(rest)
            with closing(lines):
                for line in track(lines, "Predicting", len(rest)):
                    journal.append(line)
    log.info("Results in %s: %d. Errors among them: %d.", output, journal.done, journal.failed)
    return journal.failed > 0


def _to_array(
    path: Path, names: list[str], options: dict[str, Any], output: Path, resume: bool, ray: str | None, width: int
) -> bool:
    """Like `_to_file`, and then gathers the embeddings into `output`."""
    from deploykit.bulk.vectors import lines_beside, write_vectors

    lines = lines_beside(output)
    if output.exists() and not (resume and lines.exists()):
        raise UsageError(f"{output} exists and is left alone; remove it, or choose another --output.")
    failed = _to_file(path, names, options, 1, lines, resume, ray)
    write_vectors(lines, output, len(names), width)
    log.info("%s has a row of %d values for each of those lines.", output, width)
    return failed


def _outcomes(
    predictor: "Predictor",
    files: Iterable[str | Path],
    topk: int,
    window: float | None,
    pictures: "PictureWriter | None",
) -> Iterator[Result | InputError]:
    """Yields the outcomes, and says once if a video meets an image model or a photo meets a video model."""
    noted = predictor.task in ("embedding", "detection", "segmentation")  # the notes speak of classifiers
    for outcome in _predict_each(predictor, files, topk, window):
        if pictures and isinstance(outcome, Result):
            pictures.write(outcome)
        if isinstance(outcome, Result) and bool(outcome.frames) != bool(predictor.clip_frames) and not noted:
            noted = True
            log.info(_NO_MOTION if outcome.frames else _STILL)
        yield outcome


def _listed(path: Path, clips: bool) -> list[Path]:
    from deploykit.datasets.lists import read_list

    files = read_list(path, None, clips)[0]
    if not files:
        raise UsageError(f"{path} lists no photos or videos.")
    return files


def _predict_each(
    predictor: "Predictor", files: Iterable[str | Path], topk: int, window: float | None
) -> Iterator[Result | InputError]:
    if window is None:
        sources = (whole_input() if file == STDIN else file for file in files)
        yield from predictor.predict_many(AtRest(sources) if isinstance(files, AtRest) else sources, topk)
        return
    for file in files:
        try:
            yield from predictor.predict_timeline(piped() if file == STDIN else file, window, topk)
        except InputError as error:
            yield error


def _files(inputs: list[str], clips: bool, empty_folders: list[str]) -> Iterator[str | Path]:
    """Yields the inputs, with each folder replaced by its files. Adds a folder that has none to `empty_folders`."""
    from deploykit.datasets.folders import walk

    for name in inputs:
        if name in ("", STDIN) or not Path(name).is_dir():
            yield name
            continue
        files = walk(Path(name), clips)
        first = next(files, None)
        if first:
            yield first
            yield from files
        else:
            empty_folders.append(name)
