"""The pipeline behind its queues: one for photos, one for videos and one for ready pixels."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from deploykit.core.outputs import Logits
from deploykit.errors import InputError
from deploykit.host.cancellation import Cancellation, Cancelled
from deploykit.inference.cascade import Pipeline, Scored
from deploykit.media.source import Source, name_of
from deploykit.serving.queues import Batcher, Places
from deploykit.serving.settings import ServerSettings
from deploykit.serving.uploads import Upload


class Service:
    def __init__(self, pipeline: Pipeline, settings: ServerSettings) -> None:
        self.pipeline, self.settings = pipeline, settings
        self.places, self._video_places = Places(settings.max_queue, "inputs"), Places(settings.max_videos, "videos")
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
        Gauge("deploykit_queued_inputs", "Uploading, waiting or running.", registry=registry).set_function(
            lambda: self.places.taken
        )

        engine, wait = pipeline.engine, settings.max_wait_seconds
        self._photos = Batcher(self._score, pipeline.batch_size, pipeline.workers, wait)
        self._videos = Batcher(self._score_video, 1, max(1, engine.lanes // 4), 0)  # each decodes on several threads
        self._pixels = Batcher(self._run, engine.batch_size, engine.lanes, wait)

    async def score(self, uploads: Sequence[Upload]) -> list[Scored | InputError]:
        """The caller holds a place for each. An error has the upload's name, never that of its temporary file."""
        slow = [upload.is_slow for upload in uploads]
        cancellation = Cancellation(self._closing)
        with self._video_places.take(sum(slow)):
            futures = [
                self._videos.submit((upload.source, cancellation)) if is_slow else self._photos.submit(upload.source)
                for upload, is_slow in zip(uploads, slow, strict=True)
            ]
            try:
                outcomes = await _all(futures)
            finally:
                cancellation.cancel()
        for position, (upload, outcome) in enumerate(zip(uploads, outcomes, strict=True)):
            if isinstance(outcome, InputError):
                outcomes[position] = InputError(upload.name, outcome.reason)
            self._inputs.labels("refused" if isinstance(outcome, InputError) else "answered").inc()
        return outcomes

    async def logits(self, batch: NDArray[Any]) -> Logits:
        return np.stack(await _all([self._pixels.submit(row) for row in batch]))

    def close(self) -> None:
        self._closing.cancel()
        for queue in (self._photos, self._videos, self._pixels):
            queue.close()

    def _score(self, sources: Sequence[Source]) -> list[Scored | InputError]:
        self._batches.observe(len(sources))
        return self.pipeline.score(sources)

    def _score_video(self, batch: Sequence[tuple[Source, Cancellation]]) -> list[Scored | InputError]:
        ((source, cancellation),) = batch
        try:
            return cancellation.run(self._score, [source])
        except Cancelled:
            return [InputError(name_of(source), "was cancelled")]

    def _run(self, rows: Sequence[NDArray[Any]]) -> list[Logits]:
        self._batches.observe(len(rows))
        return list(self.pipeline.engine.run(np.stack(rows)))


async def _all(futures: Sequence[asyncio.Future[Any]]) -> list[Any]:
    """Raises only when all have ended, so that none is still reading a file that is then removed."""
    try:
        await asyncio.wait(futures)
    finally:
        for future in futures:
            future.cancel()
    return [future.result() for future in futures]
