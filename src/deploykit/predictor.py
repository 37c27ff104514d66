"""From inputs to top-k, with decoding and the network overlapped on a pool of threads."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.reader import Bundle
from deploykit.errors import InputError, UsageError
from deploykit.limits import Limits
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.source import Source, name_of
from deploykit.pipeline import Pipeline
from deploykit.results import Result
from deploykit.spec import Logits


class Predictor:
    """Classifies photos and videos with a bundle. Safe to share between threads."""

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        runtime: str = "auto",
        frontend: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        limits: Limits | None = None,
    ) -> None:
        pipeline = Pipeline.open(Bundle.open(bundle), runtime, frontend, device, precision, limits or Limits())
        manifest, engine = pipeline.manifest, pipeline.engine
        self._pipeline: Pipeline | None = pipeline
        self._workers = pipeline.workers
        self._pool = ThreadPoolExecutor(self._workers, thread_name_prefix="deploykit")

        self.model: str = manifest.model.name
        self.labels: tuple[str, ...] = manifest.classes.labels
        self.runtime: str = engine.name
        self.device: str = str(engine.device)
        self.precision: str = engine.precision
        self.frontend: str = pipeline.frontend.name
        self.clip_frames: int | None = manifest.input.frames

    def predict(self, input: Source, topk: int = 5) -> Result:
        """Classifies a path, encoded bytes, a PIL image or a uint8 RGB array. Raises InputError for a bad one."""
        (outcome,) = self._classify([input], _checked(topk))
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def predict_many(self, inputs: Iterable[Source], topk: int = 5) -> Iterator[Result | InputError]:
        """Streams one outcome for each input, in order and in bounded memory. A bad input yields its error."""
        if isinstance(inputs, str | bytes | os.PathLike):
            raise UsageError("predict_many takes several inputs; for one, call predict or put it in a list.")
        return self._stream(iter(inputs), _checked(topk), self._opened().batch_size)

    def predict_timeline(self, input: Source, window: float, topk: int = 5) -> Iterator[Result]:
        """Streams a result for each `window` seconds of a video. Raises InputError where it turns out bad."""
        if not 0 < window < math.inf:
            raise UsageError(f"The window must be a number of seconds above 0, not {window}.")
        return self._timeline(input, window, _checked(topk))

    def logits(self, batch: NDArray[Any]) -> Logits:
        """The network's raw outputs for uint8 images (NHWC) or clips (NTHWC) that are already at its input size."""
        return self._opened().engine.run(np.asarray(batch))

    def close(self) -> None:
        """Finishes the work in flight, then frees the threads and the engine."""
        self._pool.shutdown()
        self._pipeline = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _opened(self) -> Pipeline:
        if self._pipeline is None:
            raise UsageError("This Predictor is closed.")
        return self._pipeline

    def _stream(self, inputs: Iterator[Source], topk: int, batch_size: int) -> Iterator[Result | InputError]:
        pending: deque[Future[list[Result | InputError]]] = deque()
        try:
            while chunk := list(islice(inputs, batch_size)):
                self._opened()
                pending.append(self._pool.submit(self._classify, chunk, topk))
                while pending and (len(pending) > 2 * self._workers or pending[0].done()):
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def _timeline(self, source: Source, seconds: float, topk: int) -> Iterator[Result]:
        pipeline = self._opened()
        reader = CpuFrontEnd.like(pipeline.frontend)  # DALI would take the whole file again for each window
        with closing(reader.windows(source, seconds)) as windows:
            for span, rows, frames in windows:
                outcome = pipeline.averaged(source, pipeline.engine.run(np.stack(rows)), frames)
                if isinstance(outcome, InputError):
                    raise outcome
                result = pipeline.result(name_of(source), outcome, topk)
                yield replace(result, start=span.start, end=span.end) if span else result

    def _classify(self, sources: Sequence[Source], topk: int) -> list[Result | InputError]:
        pipeline = self._opened()
        return [
            outcome if isinstance(outcome, InputError) else pipeline.result(name_of(source), outcome, topk)
            for source, outcome in zip(sources, pipeline.score(sources), strict=True)
        ]


def _checked(topk: int) -> int:
    if topk < 1:
        raise UsageError(f"topk must be at least 1, not {topk}.")
    return topk
