"""From inputs to top-k: a front end and a runtime, overlapped on a pool of threads."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.reader import Bundle
from deploykit.errors import InputError, UsageError
from deploykit.limits import Limits
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.registry import open_frontend
from deploykit.media.source import Source, name_of
from deploykit.runtimes.base import Runtime
from deploykit.runtimes.registry import open_runtime
from deploykit.spec import Logits, Score


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    score: float


@dataclass(frozen=True)
class Result:
    """The best classes for one input, best first. `frames` holds the indices used for a video."""

    input: str
    predictions: tuple[Prediction, ...]
    frames: tuple[int, ...] | None = None
    start: float | None = None
    end: float | None = None
    """In a timeline, the seconds from the video's first frame that this result is for."""

    def to_dict(self) -> dict[str, object]:
        """The line that `predict --format jsonl` prints for this input."""
        frames = {} if self.frames is None else {"frames": list(self.frames)}
        span = {} if self.start is None else {"start": self.start, "end": self.end}
        return {"input": self.input, **span, "predictions": [asdict(entry) for entry in self.predictions], **frames}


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
        opened = Bundle.open(bundle)
        self._manifest = manifest = opened.manifest
        engine = open_runtime(opened, runtime, device, precision)
        self._engine: Runtime | None = engine
        self._frontend = open_frontend(manifest, frontend, engine.device, limits or Limits())
        # Twice the lanes: while one worker waits for the engine, another decodes its next input.
        self._workers = 2 * engine.lanes
        self._pool = ThreadPoolExecutor(self._workers, thread_name_prefix="deploykit")

        self.model: str = manifest.model.name
        self.labels: tuple[str, ...] = manifest.classes.labels
        self.runtime: str = engine.name
        self.device: str = str(engine.device)
        self.precision: str = engine.precision
        self.frontend: str = self._frontend.name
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
        batch_size = max(self._open_engine().batch_size, self._frontend.batch_size)
        return self._stream(iter(inputs), _checked(topk), batch_size)

    def predict_timeline(self, input: Source, window: float, topk: int = 5) -> Iterator[Result]:
        """Streams a result for each `window` seconds of a video. Raises InputError where it turns out bad."""
        if not 0 < window < math.inf:
            raise UsageError(f"The window must be a number of seconds above 0, not {window}.")
        return self._timeline(input, window, _checked(topk))

    def logits(self, batch: NDArray[Any]) -> Logits:
        """The network's raw outputs for uint8 images (NHWC) or clips (NTHWC) that are already at its input size."""
        return self._open_engine().run(np.asarray(batch))

    def close(self) -> None:
        """Finishes the work in flight, then frees the threads and the engine."""
        self._pool.shutdown()
        self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_engine(self) -> Runtime:
        if self._engine is None:
            raise UsageError("This Predictor is closed.")
        return self._engine

    def _stream(self, inputs: Iterator[Source], topk: int, batch_size: int) -> Iterator[Result | InputError]:
        pending: deque[Future[list[Result | InputError]]] = deque()
        try:
            while chunk := list(islice(inputs, batch_size)):
                self._open_engine()
                pending.append(self._pool.submit(self._classify, chunk, topk))
                while pending and (len(pending) > 2 * self._workers or pending[0].done()):
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def _timeline(self, source: Source, seconds: float, topk: int) -> Iterator[Result]:
        own = self._frontend  # DALI would take the whole file again for each window
        reader = CpuFrontEnd(own.spec, own.preprocessing, own.sampling, limits=own.limits)
        with closing(reader.windows(source, seconds)) as windows:
            for span, rows, frames in windows:
                outcome = self._outcome(source, self._open_engine().run(np.stack(rows)), frames, topk)
                if isinstance(outcome, InputError):
                    raise outcome
                yield replace(outcome, start=span.start, end=span.end) if span else outcome

    def _classify(self, sources: Sequence[Source], topk: int) -> list[Result | InputError]:
        engine = self._open_engine()
        loaded = self._frontend.load(sources)
        outcomes: dict[int, Result | InputError] = dict(loaded.errors)
        rows: dict[int, list[Logits]] = {}
        for block in loaded.blocks:
            for owner, logits in zip(block.owners, engine.run(block.pixels), strict=True):
                rows.setdefault(owner, []).append(logits)
        for position, own_rows in rows.items():
            outcomes[position] = self._outcome(sources[position], np.stack(own_rows), loaded.frames.get(position), topk)
        return [outcomes[position] for position in range(len(sources))]

    def _outcome(self, source: Source, rows: Logits, frames: tuple[int, ...] | None, topk: int) -> Result | InputError:
        if not np.isfinite(rows).all():
            return InputError(name_of(source), f"the network's output is not finite in {self.precision}")
        scores = _scores(rows, self._manifest.score).mean(axis=0)
        best = np.argsort(-scores, kind="stable")[:topk]
        predictions = tuple(Prediction(int(index), self.labels[index], float(scores[index])) for index in best)
        return Result(name_of(source), predictions, frames)


def _checked(topk: int) -> int:
    if topk < 1:
        raise UsageError(f"topk must be at least 1, not {topk}.")
    return topk


def _scores(logits: Logits, score: Score) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    if score == "sigmoid":
        wide = np.exp(-np.logaddexp(0, -wide))
    elif score == "softmax":
        wide = np.exp(wide - wide.max(axis=1, keepdims=True))
        wide /= wide.sum(axis=1, keepdims=True)
    return wide
