"""A pipeline on a pool of threads, so that decoding and the network overlap."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeAlias

from deploykit.errors import InputError, UsageError
from deploykit.host.cancellation import Cancellation, Cancelled
from deploykit.inference.cascade import Pipeline
from deploykit.inference.streaming import Streamer, is_at_rest
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.snapshots import snapshot
from deploykit.media.source import Source, name_of
from deploykit.results import Result

Outcome: TypeAlias = Result | InputError

CLOSED = "This Predictor is closed."


class Workers:
    """Safe to share between threads."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._pool = ThreadPoolExecutor(pipeline.workers, thread_name_prefix="deploykit")
        self._everything = Cancellation()
        self._closed = False

    def classify(self, sources: Sequence[Source | InputError], topk: int) -> list[Outcome]:
        """On the caller's thread. An input that is already an error stays one."""
        scores = iter(self.pipeline.score([source for source in sources if not isinstance(source, InputError)]))
        outcomes: list[Outcome] = []
        for source in sources:
            scored = source if isinstance(source, InputError) else next(scores)
            if isinstance(scored, InputError):
                outcomes.append(scored)
            else:
                outcomes.append(self.pipeline.result(name_of(source), scored, topk))
        return outcomes

    def stream(self, inputs: Iterable[Source], topk: int) -> Iterator[Outcome]:
        """One outcome for each input, in order. Work that nobody waits for any longer is cancelled."""
        cancellation = Cancellation(self._everything)
        streamer = Streamer(partial(self._submit, cancellation, topk), self.pipeline.batch_size, self.pipeline.workers)
        try:
            if is_at_rest(inputs):
                yield from streamer.at_rest(inputs)
            else:
                reader = CpuFrontEnd.like(self.pipeline.frontend)
                yield from streamer.live((snapshot(source, reader) for source in inputs), self._check_open)
        except Cancelled:
            raise UsageError(CLOSED) from None
        finally:
            cancellation.cancel()

    def close(self, cancel: bool = False) -> None:
        """Waits for the work in flight, which `cancel` cuts short."""
        self._closed = True
        try:
            self._pool.shutdown(wait=not cancel)
        finally:  # also when Ctrl-C ends that wait
            self._everything.cancel()
            self._pool.shutdown()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(CLOSED)

    def _submit(
        self, cancellation: Cancellation, topk: int, batch: Sequence[Source | InputError]
    ) -> Future[list[Outcome]]:
        try:
            return self._pool.submit(cancellation.run, self.classify, batch, topk)
        except RuntimeError:
            self._check_open()
            raise
