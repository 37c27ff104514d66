"""One version of one model behind its queues: one for photos, one for videos and one for ready pixels."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploykit.core.outputs import Outputs, concatenated, rows_of
from deploykit.errors import InputError
from deploykit.host.cancellation import Cancellation, Cancelled
from deploykit.inference.cascade import Answered, Cascade
from deploykit.media.source import Source, name_of
from deploykit.serving.metrics import ServerMetrics
from deploykit.serving.queues import Batcher, Places
from deploykit.serving.uploads import Upload


class ServedModel:
    """A request stays with one of these from its start to its end, whatever is loaded in the meantime."""

    def __init__(
        self, name: str, cascade: Cascade, wait_seconds: float, video_places: Places, metrics: ServerMetrics
    ) -> None:
        self.name = name
        self.cascade = cascade
        self.version = cascade.version
        self._video_places = video_places
        self._metrics = metrics
        self._closing = Cancellation()

        engine = cascade.engine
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

    async def answer(self, uploads: Sequence[Upload]) -> list[Answered | InputError]:
        """Returns an answer or an error for each upload. The caller must hold a place for each.

        An error has the upload's name, never that of its temporary file.
        """
        slow = [upload.is_slow for upload in uploads]
        cancellation = Cancellation(self._closing)
        with self._video_places.take(sum(slow)):
            futures = []
            for upload, is_slow in zip(uploads, slow, strict=True):
                if is_slow:
                    futures.append(self._videos.submit((upload.source, cancellation)))
                else:
                    futures.append(self._photos.submit(upload.source))
            try:
                outcomes = await _wait_for_all(futures)
            finally:
                cancellation.cancel()
        for position, (upload, outcome) in enumerate(zip(uploads, outcomes, strict=True)):
            if isinstance(outcome, InputError):
                outcomes[position] = InputError(upload.name, outcome.reason)
                self._metrics.inputs.labels("refused").inc()
            else:
                self._metrics.inputs.labels("answered").inc()
                self._metrics.answers.labels(self.name, self.version, outcome.variant).inc()
        return outcomes

    async def outputs(self, batch: NDArray[Any]) -> Outputs:
        """Runs the network on preprocessed pixels. Rows of different requests may share a batch."""
        futures = [self._pixels.submit(row) for row in batch]
        return concatenated(await _wait_for_all(futures))

    def close(self) -> None:
        self._closing.cancel()
        for queue in (self._photos, self._videos, self._pixels):
            queue.close()
        del self._photos, self._videos, self._pixels  # they refer back to this, which would keep its engines loaded

    def _answer(self, sources: Sequence[Source]) -> list[Answered | InputError]:
        self._metrics.batches.observe(len(sources))
        return self.cascade.answer(sources)

    def _answer_video(self, batch: Sequence[tuple[Source, Cancellation]]) -> list[Answered | InputError]:
        ((source, cancellation),) = batch
        try:
            return cancellation.run(self._answer, [source])
        except Cancelled:
            return [InputError(name_of(source), "was cancelled")]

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
