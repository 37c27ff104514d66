"""One version of one model behind its queues: one for photos, one for videos and one for ready pixels."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.outputs import Outputs, rows_of
from deploykit.common.host.cancellation import Cancellation, Cancelled
from deploykit.errors import InputError
from deploykit.runtime.checks.evaluation import leads_of
from deploykit.runtime.inference.cascade import Answered, Cascade
from deploykit.runtime.media.image import pixels_in_photo
from deploykit.runtime.media.source import Encoded
from deploykit.runtime.serving.audit import OUTCOMES, Audit
from deploykit.runtime.serving.budgets import Budgets
from deploykit.runtime.serving.drift import DriftWatch
from deploykit.runtime.serving.metrics import Sample, ServerMetrics
from deploykit.runtime.serving.queues import Batcher
from deploykit.runtime.serving.request_log import RequestRecord
from deploykit.runtime.serving.settings import RefusedError, ServerSettings
from deploykit.runtime.serving.uploads import Upload

Kept = TypeVar("Kept")

_LOGGED_CLASSES = 3


@dataclass(frozen=True)
class _FileJob:
    """One file of a request."""

    name: str
    source: Encoded
    threshold: float | None
    keep: Callable[[Answered], object]
    cancellation: Cancellation
    record: RequestRecord


class ServedModel:
    """A request stays with one of these from its start to its end, whatever is loaded in the meantime."""

    def __init__(
        self, name: str, cascade: Cascade, settings: ServerSettings, budgets: Budgets, metrics: ServerMetrics
    ) -> None:
        cascade.warm_up()
        self.name = name
        self.cascade = cascade
        self.version = cascade.version
        self._limits = settings.limits
        self._budgets = budgets
        self._metrics = metrics
        self._closing = Cancellation()
        self._log_answers = settings.log_answers
        self._watch = DriftWatch(cascade)
        self._audit = None
        if settings.audit:
            audits = {outcome: metrics.audits.labels(name, self.version, outcome) for outcome in OUTCOMES}
            self._audit = Audit(cascade, settings, budgets.inputs, audits)

        engine, wait_seconds = cascade.engine, settings.max_wait_seconds
        self._photos = Batcher(self._answer, cascade.batch_size, cascade.workers, wait_seconds)
        self._videos = Batcher(self._answer_video, 1, max(1, engine.lanes // 4), 0)  # each decodes on several threads
        self._pixels = Batcher(self._run, engine.batch_size, engine.lanes, wait_seconds)

    def describe(self) -> dict[str, str]:
        engine = self.cascade.engine
        return {
            "name": self.name,
            "version": self.version,
            "network": self.cascade.manifest.model.name,
            "task": self.cascade.task.name,
            "precision": engine.precision,
            "runtime": engine.name,
        }

    def samples(self) -> Iterator[Sample]:
        own = {"model": self.name, "version": self.version}
        yield from ((key, suffix, own | labels, value) for key, suffix, labels, value in self._watch.samples())
        if self._audit and (accuracy := self.cascade.manifest.accuracy):
            yield "expected_agreement", "", own, accuracy.top1_agreement

    async def answer(
        self,
        uploads: Sequence[Upload],
        keep: Callable[[Upload, Answered], Kept],
        record: RequestRecord,
        threshold: float | None = None,
    ) -> list[Kept | InputError]:
        """Returns what `keep` makes of each upload's answer, or its error. The caller must hold a place for each.

        `keep` runs on a worker as soon as the answer is there, so that a mask neither holds up the event loop nor
        waits in memory for the other files. It may refuse the request.
        """
        cancellation = Cancellation(self._closing)
        queues = [self._videos if upload.is_slow else self._photos for upload in uploads]
        with self._budgets.videos.take(queues.count(self._videos)):
            jobs = [
                _FileJob(each.name, each.source, threshold, partial(keep, each), cancellation, record)
                for each in uploads
            ]
            futures = [queue.submit(job) for queue, job in zip(queues, jobs, strict=True)]
            try:
                outcomes = await _wait_for_all(futures)
            finally:
                cancellation.cancel()
        for outcome in outcomes:
            if isinstance(outcome, RefusedError):
                raise outcome
        return outcomes

    async def outputs(self, batch: NDArray[Any]) -> list[Outputs]:
        """Runs the network on ready pixels, and returns a batch of one for each row. Requests may share a run."""
        return await _wait_for_all([self._pixels.submit(row) for row in batch])

    def close(self) -> None:
        self._closing.cancel()
        if self._audit:
            self._audit.close()
        for queue in (self._photos, self._videos, self._pixels):
            queue.close()
        del self._photos, self._videos, self._pixels  # they refer back to this, which would keep its engines loaded

    def _answer(self, batch: Sequence[_FileJob]) -> list[object]:
        """Returns an outcome for each job. Those at one threshold run together."""
        self._metrics.batches.observe(len(batch))
        outcomes: list[object] = [InputError(job.name, "was cancelled") for job in batch]
        for threshold in {job.threshold for job in batch}:
            jobs = {
                position: job
                for position, job in enumerate(batch)
                if job.threshold == threshold and not job.cancellation.cancelled
            }
            sources = [job.source for job in jobs.values()]
            largest = max((pixels_in_photo(source, self._limits) for source in sources), default=0)
            with self._budgets.pixels.take(largest):  # they are decoded, and their masks enlarged, one after another
                answers = self.cascade.with_threshold(threshold).answer(sources)
                for position, job in jobs.items():
                    outcomes[position] = self._outcome(job, next(answers))
        return outcomes

    def _answer_video(self, batch: Sequence[_FileJob]) -> list[object]:
        (job,) = batch
        try:
            return job.cancellation.run(self._answer, batch)
        except Cancelled:
            return [InputError(job.name, "was cancelled")]

    def _outcome(self, job: _FileJob, answered: Answered | InputError) -> object:
        if isinstance(answered, InputError):
            self._metrics.inputs.labels("refused").inc()
            return InputError(job.name, answered.reason)  # never the name of its temporary file
        try:
            kept = job.keep(answered)
        except RefusedError as refusal:  # returned, or the batcher would run the whole batch again
            job.cancellation.cancel()
            return RefusedError(refusal.status, str(refusal))  # without the traceback, which holds the answer
        self._metrics.inputs.labels("answered").inc()
        self._metrics.answers.labels(self.name, self.version, answered.variant).inc()
        self._watch.count(*leads_of(self.cascade.task, [answered]))
        if self._log_answers:
            (result,) = self.cascade.with_threshold(job.threshold).results([job.name], [answered], _LOGGED_CLASSES)
            job.record.note(result)
        if self._audit:
            self._audit.offer(job.source, answered.answer, job.threshold)
        return kept

    def _run(self, rows: Sequence[NDArray[Any]]) -> list[Outputs]:
        self._metrics.batches.observe(len(rows))
        outputs = self.cascade.engine.run(np.stack(rows))
        return [rows_of(outputs, row, row + 1) for row in range(len(rows))]


async def _wait_for_all(futures: Sequence[asyncio.Future[Any]]) -> list[Any]:
    """Returns the futures' results.

    It raises only when all have ended, so that none is still reading a file that is then removed.
    """
    try:
        await asyncio.wait(futures)
    finally:
        for future in futures:
            future.cancel()
    return [future.result() for future in futures]
