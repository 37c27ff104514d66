"""Admits work up to a limit, and runs it in batches on threads of its own."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from deploykit.serving.settings import RefusedError

In = TypeVar("In")
Out = TypeVar("Out")


class Places:
    """Used from the event loop only."""

    def __init__(self, count: int, what: str) -> None:
        self.count, self.what, self.taken = count, what, 0

    @contextmanager
    def take(self, wanted: int = 1, held: int = 0) -> Iterator[None]:
        """`held` is how many the same request has already."""
        if held + wanted > self.count:  # trying again would never help
            raise RefusedError(413, f"A request may hold up to {self.count} {self.what}.")
        if self.taken + wanted > self.count:
            raise RefusedError(503, f"The queue of {self.what} is full; try again.")
        self.taken += wanted
        try:
            yield
        finally:
            self.taken -= wanted


class Batcher(Generic[In, Out]):
    """A free worker takes what is waiting, up to `size`, and waits at most `wait_seconds` from the first arrival."""

    def __init__(
        self, run: Callable[[Sequence[In]], Sequence[Out]], size: int, workers: int, wait_seconds: float
    ) -> None:
        self._run, self._size, self._wait_seconds = run, size, wait_seconds
        self._waiting: SimpleQueue[tuple[float, In, Future[Out]] | None] = SimpleQueue()
        self._collecting = threading.Lock()  # or idle workers would split a batch between them
        self._workers = [threading.Thread(target=self._work, daemon=True) for _ in range(workers)]
        for worker in self._workers:
            worker.start()

    def submit(self, item: In) -> asyncio.Future[Out]:
        future: Future[Out] = Future()
        self._waiting.put((time.monotonic(), item, future))
        return asyncio.wrap_future(future)

    def close(self) -> None:
        """After the work that is waiting."""
        self._waiting.put(None)
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        while batch := self._collect():
            self._settle([entry for entry in batch if entry[1].set_running_or_notify_cancel()])
            del batch  # an idle worker must not hold on to uploads

    def _collect(self) -> list[tuple[In, Future[Out]]]:
        batch: list[tuple[In, Future[Out]]] = []
        deadline = None
        with self._collecting, suppress(Empty):
            while len(batch) < self._size:
                entry = self._waiting.get(timeout=deadline and max(0, deadline - time.monotonic()))
                if entry is None:
                    self._waiting.put(None)  # for the next worker
                    break
                deadline = deadline or entry[0] + self._wait_seconds
                batch.append(entry[1:])
        return batch

    def _settle(self, batch: Sequence[tuple[In, Future[Out]]]) -> None:
        try:
            outcomes = self._run([item for item, _ in batch]) if batch else []
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
            else:  # so that it costs only the input that caused it
                for entry in batch:
                    self._settle([entry])
        else:
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                future.set_result(outcome)
