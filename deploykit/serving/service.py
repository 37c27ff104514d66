"""The cascade behind its queues: one for photos, one for videos and one for ready pixels."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from deploykit.core.outputs import Outputs, concatenated, rows_of
from deploykit.errors import InputError
from deploykit.host.cancellation import Cancellation, Cancelled
from deploykit.inference.cascade import Answered, Cascade
from deploykit.media.source import Source, name_of
from deploykit.serving.queues import Batcher, Places
from deploykit.serving.settings import ServerSettings
from deploykit.serving.uploads import Upload


class Service:
    """Holds what all routes share: the cascade, its queues and the metrics."""

    def __init__(self, cascade: Cascade, settings: ServerSettings) -> None:
        self.cascade = cascade
        self.settings = settings
        self.places = Places(settings.max_queue, "inputs")
        self._video_places = Places(settings.max_videos, "videos")
        self.draining = False
        self._closing = Cancellation()

        self.metrics = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("deploykit_requests", "Answered requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram("deploykit_request_seconds", "From headers to answer.", ["route"], registry=registry)
        self._inputs = Counter("deploykit_inputs", "Photos and videos.", ["outcome"], registry=registry)
        self._batches = Histogram(
            "deploykit_batch_size", "Inputs run together.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=registry
        )
        queued = Gauge("deploykit_queued_inputs", "Uploading, waiting or running.", registry=registry)
        queued.set_function(lambda: self.places.taken)

        engine = cascade.engine
        wait = settings.max_wait_seconds
        self._photos = Batcher(self._answer, cascade.batch_size, cascade.workers, wait)
        self._videos = Batcher(self._answer_video, 1, max(1, engine.lanes // 4), 0)  # each decodes on several threads
        self._pixels = Batcher(self._run, engine.batch_size, engine.lanes, wait)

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
                self._inputs.labels("refused").inc()
            else:
                self._inputs.labels("answered").inc()
        return outcomes

    async def outputs(self, batch: NDArray[Any]) -> Outputs:
        """Runs the network on preprocessed pixels. Rows of different requests may share a batch."""
        futures = [self._pixels.submit(row) for row in batch]
        return concatenated(await _wait_for_all(futures))

    def close(self) -> None:
        self._closing.cancel()
        for queue in (self._photos, self._videos, self._pixels):
            queue.close()

    def _answer(self, sources: Sequence[Source]) -> list[Answered | InputError]:
        self._batches.observe(len(sources))
        return self.cascade.answer(sources)

    def _answer_video(self, batch: Sequence[tuple[Source, Cancellation]]) -> list[Answered | InputError]:
        ((source, cancellation),) = batch
        try:
            return cancellation.run(self._answer, [source])
        except Cancelled:
            return [InputError(name_of(source), "was cancelled")]

    def _run(self, rows: Sequence[NDArray[Any]]) -> list[Outputs]:
        self._batches.observe(len(rows))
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
