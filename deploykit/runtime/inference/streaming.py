"""Runs a stream of inputs on a pool of threads, and gives the outcomes back in order."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

In = TypeVar("In")
Out = TypeVar("Out")

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class AtRest(Generic[In]):
    """Marks inputs that are as good as a list: drawing one never waits for long, and none changes afterwards."""

    inputs: Iterable[In]

    def __iter__(self) -> Iterator[In]:
        return iter(self.inputs)


def is_at_rest(inputs: object) -> bool:
    return isinstance(inputs, list | tuple | AtRest)


@dataclass(frozen=True)
class Streamer(Generic[In, Out]):
    """Cuts a stream of inputs into batches, keeps the workers busy with them, and yields the outcomes in order.

    If drawing an input raises, the outcomes of the inputs before it come first, and then the error.
    """

    submit: Callable[[Sequence[In]], Future[list[Out]]]
    """Starts the work on a batch."""
    batch_size: int
    workers: int
    is_slow: Callable[[In], bool]
    """Picks the inputs that are a task of their own, so that several workers can share them."""

    def at_rest(self, inputs: Iterable[In]) -> Iterator[Out]:
        """Yields the outcomes of inputs that never keep us waiting, drawn in whole batches on the caller's thread."""
        running: deque[Future[list[Out]]] = deque()
        iterator, ended, failure = iter(inputs), False, None
        while not ended:
            batch: list[In] = []
            try:
                batch += islice(iterator, self.batch_size)  # which keeps those before an error
            except Exception as error:
                failure = error
            ended = len(batch) < self.batch_size
            running.extend(self._start(batch))
            while running and (ended or len(running) > 2 * self.workers or running[0].done()):
                yield from running.popleft().result()
        if failure:
            raise failure

    def live(self, inputs: Iterator[In], check_open: Callable[[], object]) -> Iterator[Out]:
        """Yields the outcomes of inputs that may be slow to come, such as a camera's frames.

        The inputs are drawn on a thread of their own, so that a slow one holds back no earlier answer. A batch that is
        not full starts when a worker is free.

        Args:
            inputs: The inputs to draw.
            check_open: Called while waiting for an input. It raises if the wait has become pointless.
        """
        running: deque[Future[list[Out]]] = deque()
        prefetcher = _Prefetcher(inputs, ahead=2 * self.workers * self.batch_size)
        try:
            while not prefetcher.ended or prefetcher.drawn or running:
                unfinished = sum(not future.done() for future in running)
                has_free_worker = unfinished < self.workers
                if len(prefetcher.drawn) >= self.batch_size or (prefetcher.drawn and has_free_worker):
                    for future in self._start(prefetcher.take(self.batch_size)):
                        running.append(future)
                        future.add_done_callback(prefetcher.wake)
                elif running and running[0].done():
                    for outcome in running.popleft().result():
                        yield outcome
                        prefetcher.make_room()
                else:
                    if not running and not prefetcher.ended:
                        check_open()
                    prefetcher.wait()
        finally:
            prefetcher.stop()
        if prefetcher.failure:
            raise prefetcher.failure

    def _start(self, batch: Sequence[In]) -> Iterator[Future[list[Out]]]:
        """Submits each slow input alone, and the inputs between them together."""
        if len(batch) == 1:
            yield self.submit(batch)
            return
        for is_slow, inputs in groupby(batch, self.is_slow):
            if is_slow:
                yield from (self.submit([each]) for each in inputs)
            else:
                yield self.submit(list(inputs))


class _Prefetcher(Generic[In]):
    """Draws inputs on its own thread, up to `ahead` beyond those that have been answered."""

    def __init__(self, inputs: Iterator[In], ahead: int) -> None:
        self.drawn: deque[In] = deque()
        self.ended = False
        self.failure: BaseException | None = None
        self._room = threading.Semaphore(ahead)
        self._stopped = False
        self._news: SimpleQueue[None] = SimpleQueue()
        # A daemon, because the inputs may wait for ever on a camera or a queue.
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._draw, inputs), name="deploykit-inputs", daemon=True).start()

    def take(self, limit: int) -> list[In]:
        return [self.drawn.popleft() for _ in range(min(limit, len(self.drawn)))]

    def make_room(self) -> None:
        """Lets one more input be drawn, now that one has been answered."""
        self._room.release()

    def wake(self, _: object = None) -> None:
        self._news.put(None)

    def wait(self) -> None:
        """Blocks until `wake` is called or the polling interval ends, and then forgets all wake-ups so far."""
        with suppress(Empty):
            self._news.get(timeout=_POLL_SECONDS)
            while True:
                self._news.get_nowait()

    def stop(self) -> None:
        self._stopped = True
        self._room.release()

    def _draw(self, inputs: Iterator[In]) -> None:
        try:
            while self._room.acquire() and not self._stopped:
                self.drawn.append(next(inputs))
                self.wake()
        except StopIteration:
            pass
        except BaseException as error:  # raised again on the caller's thread
            self.failure = error
        self.ended = True
        self.wake()
