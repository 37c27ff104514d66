"""Runs the inputs of `deploykit predict`, and sends the results to stdout, a results file or an array."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deploykit.cli.output import OutputFormat, ResultWriter
from deploykit.common.bundle.graphs import sha256_of
from deploykit.common.bundle.manifest import MANIFEST_FILE
from deploykit.common.bundle.reader import Bundle
from deploykit.common.host.progress import track
from deploykit.errors import InputError, UsageError
from deploykit.predictor import Predictor
from deploykit.results import Result
from deploykit.runtime.inference.streaming import AtRest
from deploykit.runtime.media.python_objects import Input

if TYPE_CHECKING:
    from deploykit.cli.pictures import PictureWriter
    from deploykit.runtime.bulk.journal import Journal
    from deploykit.runtime.inference.frame_run import FrameOptions

log = logging.getLogger(__name__)

_NO_MOTION = (
    "This is an image model: for a video it averages object classes over frames and sees no motion. "
    "For actions, export with --recipe kinetics400-tsm-resnet50."
)
_STILL = "This model takes clips, so a photo is classified as a clip in which nothing moves."


@dataclass(frozen=True)
class PredictRun:
    """The flags of one `predict`, once they have been checked."""

    bundle: Bundle
    options: dict[str, Any]
    """The keywords that the `Predictor` is opened with."""
    topk: int
    window: float | None
    frames: "FrameOptions | None"
    pictures: "PictureWriter | None"
    resume: bool
    ray: str | None

    def to_stdout(self, files: Iterable[Input], format: OutputFormat) -> bool:
        """Prints the results, and returns whether any input failed."""
        failed = False
        with (
            self._open() as predictor,
            closing(ResultWriter(format, self.bundle.manifest, self._added_columns())) as writer,
            closing(self._by_frame(predictor, files) if self.frames else self._outcomes(predictor, files)) as outcomes,
        ):
            for outcome in outcomes:
                failed |= isinstance(outcome, InputError)
                writer.write(outcome)
        return failed

    def _added_columns(self) -> list[str]:
        if self.frames:
            return ["frame", "start", *["track"] * self.frames.track, *["reused"] * self.frames.skip_still]
        return [] if self.window is None else ["start", "end"]

    def to_file(self, names: list[str], output: Path) -> bool:
        """Writes the results to `output`, and returns whether any input failed, in this run or before it."""
        from deploykit.runtime.bulk.journal import JobRecord, open_journal  # its lock is slow to import

        job = JobRecord(
            manifest_sha256=sha256_of(self.bundle.folder / MANIFEST_FILE),
            precision=self.options["precision"],
            topk=self.topk,
            threshold=self.options["threshold"],
            keyframes=self.options["keyframes"] or None,
            classes=self.options["classes"],
        )
        with open_journal(output, names, job, self.resume) as journal:
            if journal.done:
                log.info("%d of %d inputs are done already.", journal.done, len(names))
            if self.pictures:
                self.pictures.expect(names, done=journal.done)
            if rest := names[journal.done :]:
                with closing(self._lines(rest, journal)) as lines:
                    for line in track(lines, "Predicting", len(rest)):
                        journal.append(line)
        log.info("Results in %s: %d. Errors among them: %d.", output, journal.done, journal.failed)
        return journal.failed > 0

    def to_array(self, names: list[str], output: Path) -> bool:
        """Runs `to_file`, and then gathers the vectors into `output`, if the task gives any."""
        from deploykit.runtime.bulk.journal import write_vectors

        task = self.bundle.manifest.make_task()
        if task.vector_key is None:
            log.warning(
                "%s will hold JSON lines, since only embeddings and a regressor's values fill an array.", output
            )
            return self.to_file(names, output)
        shape = task.served[task.vector_key]
        lines = Path(f"{output}.jsonl")  # the job resumes from these, which name each row's input and hold any error
        if output.exists() and not (self.resume and lines.exists()):
            raise UsageError(f"{output} exists and is left alone; remove it, or choose another --output.")
        failed = replace(self, topk=1).to_file(names, lines)  # --topk changes no vector, so it must not bar a resume
        write_vectors(lines, output, task.vector_key, len(names), shape)
        log.info("%s has a row of %s values for each of those lines.", output, "x".join(map(str, shape)))
        return failed

    def _open(self) -> Predictor:
        predictor = Predictor(self.bundle.folder, **self.options)
        log.info("%s, from %s", predictor._opened().cascade, self.bundle.folder)
        return predictor

    def _lines(self, names: list[str], journal: "Journal") -> Generator[dict[str, object], None, None]:
        """Yields the line for each input, after telling the journal which precision answers."""
        if self.ray:
            from deploykit.runtime.bulk.ray_job import predict_on_ray

            yield from predict_on_ray(self.bundle, names, self.ray, self.options, self.topk, journal.record_precision)
            return
        with self._open() as predictor:
            journal.record_precision(predictor.precision)
            for outcome in self._outcomes(predictor, AtRest(names)):
                yield outcome.to_dict()

    def _by_frame(self, predictor: Predictor, files: Iterable[Input]) -> Generator[Result | InputError, None, None]:
        assert self.frames
        pictures = self.pictures
        for file in files:
            try:
                frames = predictor._frames(file, self.frames, self.topk, with_others=bool(pictures and pictures.draws))
                with closing(frames):
                    yield from pictures.writing_frames(frames) if pictures else (each for _, each in frames if each)
            except InputError as error:
                yield error

    def _outcomes(self, predictor: Predictor, files: Iterable[Input]) -> Generator[Result | InputError, None, None]:
        """Yields the outcomes, and says once if a video meets an image model or a photo meets a video model."""
        noted = not self.bundle.manifest.make_task().scores_classes  # the notes speak of classifiers
        for outcome in self._predict_each(predictor, files):
            if self.pictures and isinstance(outcome, Result):
                try:
                    self.pictures.write(outcome)
                except InputError as error:
                    yield InputError(outcome.input, f"cannot be drawn: on a second reading it {error.reason}")
                    continue
            if not noted and isinstance(outcome, Result) and bool(outcome.frames) != bool(predictor.clip_frames):
                noted = True
                log.info(_NO_MOTION if outcome.frames else _STILL)
            yield outcome

    def _predict_each(self, predictor: Predictor, files: Iterable[Input]) -> Iterator[Result | InputError]:
        if self.window is None:
            yield from predictor.predict_many(files, self.topk)
            return
        for file in files:
            try:
                yield from predictor.predict_timeline(file, self.window, self.topk)
            except InputError as error:
                yield error
