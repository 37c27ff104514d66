"""Runs the inputs of `deploykit predict`, and sends the results to stdout, a results file or an array."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deploykit.api.opening import open_predictor
from deploykit.cli.output import ResultWriter
from deploykit.errors import InputError, UsageError
from deploykit.results import Result
from deploykit.runtime.inference.streaming import AtRest

if TYPE_CHECKING:
    from deploykit.cli.pictures import PictureWriter
    from deploykit.predictor import Predictor
    from deploykit.runtime.bulk.journal import JobRecord, Journal
    from deploykit.runtime.media.python_objects import Input

log = logging.getLogger(__name__)

_NO_MOTION = (
    "This is an image model: for a video it averages object classes over frames and sees no motion. "
    "For actions, export with --recipe kinetics400-tsm-resnet50."
)
_STILL = "This model takes clips, so a photo is classified as a clip in which nothing moves."


@dataclass(frozen=True)
class PredictRun:
    """The flags of one `predict`, once they have been checked."""

    bundle: Path
    options: dict[str, Any]
    """The keywords that the `Predictor` is opened with."""
    topk: int
    window: float | None
    pictures: "PictureWriter | None"
    resume: bool
    ray: str | None

    def to_stdout(self, files: Iterable["Input"], make_writer: Callable[[], ResultWriter]) -> bool:
        """Prints the results, and returns whether any input failed."""
        failed = False
        with open_predictor(self.bundle, **self.options) as predictor, closing(make_writer()) as writer:
            for outcome in self._outcomes(predictor, files):
                if isinstance(outcome, InputError):
                    failed = True
                writer.write(outcome)
        return failed

    def to_file(self, names: list[str], output: Path) -> bool:
        """Writes the results to `output`, and returns whether any input failed, in this run or before it."""
        from deploykit.common.host.progress import track
        from deploykit.runtime.bulk.journal import open_journal

        with open_journal(output, names, self._job_record(), self.resume) as journal:
            if journal.done:
                log.info("%d of %d inputs are done already.", journal.done, len(names))
            if self.pictures:
                self.pictures.expect(names, done=journal.done)
            rest = names[journal.done :]
            if rest:
                with closing(self._lines(rest, journal)) as lines:
                    for line in track(lines, "Predicting", len(rest)):
                        journal.append(line)
        log.info("Results in %s: %d. Errors among them: %d.", output, journal.done, journal.failed)
        return journal.failed > 0

    def to_array(self, names: list[str], output: Path, width: int) -> bool:
        """Like `to_file`, and then gathers the embeddings into `output`."""
        from deploykit.runtime.bulk.vectors import lines_beside, write_vectors

        lines = lines_beside(output)
        if output.exists() and not (self.resume and lines.exists()):
            raise UsageError(f"{output} exists and is left alone; remove it, or choose another --output.")
        failed = replace(self, topk=1).to_file(names, lines)  # --topk changes no embedding, so it must not bar a resume
        write_vectors(lines, output, len(names), width)
        log.info("%s has a row of %d values for each of those lines.", output, width)
        return failed

    def _job_record(self) -> "JobRecord":
        from deploykit.common.bundle.graphs import sha256_of
        from deploykit.common.bundle.manifest import MANIFEST_FILE
        from deploykit.runtime.bulk.journal import JobRecord

        threshold, keyframes = self.options["threshold"], self.options["keyframes"]
        fits_format_1 = threshold is None and not keyframes
        return JobRecord(
            format_version=1 if fits_format_1 else 2,
            manifest_sha256=sha256_of(self.bundle / MANIFEST_FILE),
            precision=self.options["precision"],
            topk=self.topk,
            threshold=threshold,
            keyframes=keyframes or None,
        )

    def _lines(self, names: list[str], journal: "Journal") -> Generator[dict[str, object], None, None]:
        """Yields the line for each input, after telling the journal which precision answers."""
        if self.ray:
            from deploykit.common.bundle.reader import Bundle
            from deploykit.runtime.bulk.ray_job import predict_on_ray

            bundle = Bundle.open(self.bundle)
            yield from predict_on_ray(bundle, names, self.ray, self.options, self.topk, journal.record_precision)
            return
        with open_predictor(self.bundle, **self.options) as predictor:
            journal.record_precision(predictor.precision)
            for outcome in self._outcomes(predictor, AtRest(names)):
                yield outcome.to_dict()

    def _outcomes(self, predictor: "Predictor", files: Iterable["Input"]) -> Iterator[Result | InputError]:
        """Yields the outcomes, and says once if a video meets an image model or a photo meets a video model."""
        noted = predictor.task in ("embedding", "detection", "segmentation")  # the notes speak of classifiers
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

    def _predict_each(self, predictor: "Predictor", files: Iterable["Input"]) -> Iterator[Result | InputError]:
        if self.window is None:
            yield from predictor.predict_many(files, self.topk)
            return
        for file in files:
            try:
                yield from predictor.predict_timeline(file, self.window, self.topk)
            except InputError as error:
                yield error
