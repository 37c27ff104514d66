"""Runs a stream of inputs on a pool of threads, and gives the outcomes back in order.

If drawing an input raises, the outcomes of the inputs before it come first, and then the error.
"""

import contextvars
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

In = TypeVar("In")
Out = TypeVar("Out")
Start = Callable[[Sequence[In]], Iterable[Future[list[Out]]]]
"""Starts the work on a batch, as one task or several."""

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class AtRest(Generic[In]):
    """Marks inputs that are as good as a list: drawing one never waits for long, and none changes afterwards."""

    inputs: Iterable[In]

    def __iter__(self) -> Iterator[In]:
        return iter(self.inputs)


def is_at_rest(inputs: object) -> bool:
    return isinstance(inputs, list | tuple | AtRest)


def stream_at_rest(inputs: Iterable[In], start: Start[In, Out], batch_size: int, workers: int) -> Iterator[Out]:
    """Yields the outcomes of inputs that never keep us waiting, drawn in whole batches on the caller's thread."""
    running: deque[Future[list[Out]]] = deque()
    iterator, ended, failure = iter(inputs), False, None
    while not ended:
        batch: list[In] = []
        try:
            batch += islice(iterator, batch_size)  # which keeps those before an error
        except Exception as error:
            failure = error
        ended = len(batch) < batch_size
        running.extend(start(batch))
        while running and (ended or len(running) > 2 * workers or running[0].done()):
            yield from running.popleft().result()
    if failure:
        raise failure


def stream_live(
    inputs: Iterator[In],
    start: Start[In, Out],
    batch_size: int,
    workers: int,
    check_open: Callable[[], object],
    max_ahead: int = sys.maxsize,
) -> Iterator[Out]:
    """Yields the outcomes of inputs that may be slow to come, such as a camera's frames.

    The inputs are drawn on a thread of their own, so that a slow one holds back no earlier answer. A batch that is
    not full starts when a worker is free.

    `check_open` is called while waiting for an input. It raises if the wait has become pointless. No more
    than `max_ahead` inputs are drawn beyond those whose outcomes the caller is done with.
    """
    running: deque[Future[list[Out]]] = deque()
    prefetcher = _Prefetcher(inputs, ahead=min(max_ahead, 2 * workers * batch_size))
    try:
        while not prefetcher.ended or prefetcher.drawn or running:
            unfinished = sum(not future.done() for future in running)
            has_free_worker = unfinished < workers
            if len(prefetcher.drawn) >= batch_size or (prefetcher.drawn and has_free_worker):
                for future in start(prefetcher.take(batch_size)):
                    running.append(future)
                    future.add_done_callback(prefetcher.wake)
            elif running and running[0].done():
                for outcome in running.popleft().result():
                    yield outcome
                    prefetcher.room.release()
            else:
                if not running and not prefetcher.ended:
                    check_open()
                prefetcher.wait()
    finally:
        prefetcher.stop()
    if prefetcher.failure:
        raise prefetcher.failure


class _Prefetcher(Generic[In]):
    """Draws inputs on its own thread, up to `ahead` beyond those that have been answered."""

    def __init__(self, inputs: Iterator[In], ahead: int) -> None:
        self.drawn: deque[In] = deque()
        self.ended = False
        self.failure: BaseException | None = None
        self.room = threading.Semaphore(ahead)
        """Release it once for each input that has been answered."""
        self._stopped = False
        self._news: SimpleQueue[None] = SimpleQueue()
        # A daemon, because the inputs may wait for ever on a camera or a queue.
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._draw, inputs), name="deploykit-inputs", daemon=True).start()

    def take(self, limit: int) -> list[In]:
        return [self.drawn.popleft() for _ in range(min(limit, len(self.drawn)))]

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
        self.room.release()

    def _draw(self, inputs: Iterator[In]) -> None:
        try:
            while self.room.acquire() and not self._stopped:
                self.drawn.append(next(inputs))
                self.wake()
        except StopIteration:
            pass
        except BaseException as error:  # raised again on the caller's thread
            self.failure = error
        self.ended = True
        self.wake()
