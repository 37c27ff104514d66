"""A cascade on a pool of threads, so that decoding and inference overlap."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import TypeAlias, TypeVar

from deploykit.common.host.cancellation import Cancellation, Cancelled
from deploykit.common.host.machine import CPU
from deploykit.errors import InputError, UsageError
from deploykit.runtime.inference.cascade import Answered, Cascade
from deploykit.runtime.inference.streaming import is_at_rest, stream_at_rest, stream_live
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.python_objects import snapshot
from deploykit.runtime.media.source import Source, may_be_video, name_of

In = TypeVar("In")
Kept = TypeVar("Kept")
Keep: TypeAlias = Callable[[Sequence[str], Sequence[Answered]], Sequence[Kept]]
"""Takes a batch's names and answers, and returns what the caller wants of each: a Result, or a decision."""

CLOSED = "This Predictor is closed."


class Workers:
    """Safe to share between threads."""

    def __init__(self, cascade: Cascade) -> None:
        self.cascade = cascade
        self._pool = ThreadPoolExecutor(cascade.workers, thread_name_prefix="deploykit")
        self._everything = Cancellation()
        self._closed = False

    def run(self, sources: Sequence[Source | InputError], keep: Keep[Kept]) -> list[Kept | InputError]:
        """Runs one batch on the caller's thread. An input that is already an error stays one."""
        readable = [source for source in sources if not isinstance(source, InputError)]
        outcomes = list(self.cascade.answer(readable))
        answered = [outcome for outcome in outcomes if isinstance(outcome, Answered)]
        names = [name_of(source) for source, own in zip(readable, outcomes, strict=True) if isinstance(own, Answered)]
        kept = keep(names, answered) if answered else []
        return _among_errors(_among_errors(kept, outcomes), sources)

    def stream(self, inputs: Iterable[Source | InputError], keep: Keep[Kept]) -> Iterator[Kept | InputError]:
        """Yields one outcome for each input, in order. Work that nobody waits for any longer is cancelled."""
        size, workers = self.cascade.batch_size, self.cascade.workers
        if size > 1 and self.cascade.engine.device == CPU:  # fewer hand-overs gain a small network 5%
            size *= 2
        with self._cancelling() as cancellation:
            start = partial(self._start, cancellation, keep)
            if is_at_rest(inputs):
                yield from stream_at_rest(inputs, start, size, workers)
            else:
                reader = CpuFrontEnd.like(self.cascade.frontend)
                copies = (snapshot(source, reader) for source in inputs)
                yield from stream_live(copies, start, size, workers, self._check_open)

    def map(self, work: Callable[[Sequence[In]], list[Kept]], inputs: Iterator[In], max_ahead: int) -> Iterator[Kept]:
        """Yields what `work` makes of batches of inputs, in order. It draws the inputs on a thread of their own."""
        size, workers = self.cascade.batch_size, self.cascade.workers
        with self._cancelling() as cancellation:

            def start(batch: Sequence[In]) -> list[Future[list[Kept]]]:
                return [self._submit(cancellation, partial(work, batch))]

            yield from stream_live(inputs, start, size, workers, self._check_open, max_ahead)

    def close(self, cancel: bool = True) -> None:
        """Waits for the work in flight, which `cancel` cuts short."""
        self._closed = True
        try:
            self._pool.shutdown(wait=not cancel)
        finally:  # also when Ctrl-C ends that wait
            self._everything.cancel()
            self._pool.shutdown()

    @contextmanager
    def _cancelling(self) -> Iterator[Cancellation]:
        """Cancels one call's work when that call ends. Only `close` cancels it earlier."""
        cancellation = Cancellation(self._everything)
        try:
            yield cancellation
        except Cancelled:
            raise UsageError(CLOSED) from None
        finally:
            cancellation.cancel()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(CLOSED)

    def _start(
        self, cancellation: Cancellation, keep: Keep[Kept], batch: Sequence[Source | InputError]
    ) -> list[Future[list[Kept | InputError]]]:
        """Submits each video alone, so that several workers can share them, and the inputs between them together."""
        tasks: list[list[Source | InputError]] = []
        for is_video, group in groupby(batch, lambda source: len(batch) > 1 and may_be_video(source)):
            sources = list(group)
            tasks += [[each] for each in sources] if is_video else [sources]
        return [self._submit(cancellation, partial(self.run, task, keep)) for task in tasks]

    def _submit(self, cancellation: Cancellation, work: Callable[[], Kept]) -> Future[Kept]:
        try:
            return self._pool.submit(cancellation.run, work)
        except RuntimeError:
            self._check_open()
            raise


def _among_errors(values: Sequence[Kept], places: Sequence[object]) -> list[Kept | InputError]:
    """Returns the errors of `places`, with `values` in the other places, in order."""
    remaining = iter(values)
    return [place if isinstance(place, InputError) else next(remaining) for place in places]
