"""Runs work in batches, on threads of its own."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class _Job(Generic[In, Out]):
    item: In
    future: Future[Out]
    arrived_at: float


class Batcher(Generic[In, Out]):
    """Gathers items into batches, and calls `run` on each batch from a worker thread.

    A free worker takes up to `size` items. It waits for more until `wait_seconds` after the first one arrived.
    """

    def __init__(
        self, run: Callable[[Sequence[In]], Sequence[Out]], size: int, workers: int, wait_seconds: float
    ) -> None:
        self._run = run
        self._size = size
        self._wait_seconds = wait_seconds
        self._waiting: SimpleQueue[_Job[In, Out] | None] = SimpleQueue()  # None tells the workers to stop
        self._collecting = threading.Lock()  # or idle workers would split a batch between them
        self._workers = [threading.Thread(target=self._work, daemon=True) for _ in range(workers)]
        for worker in self._workers:
            worker.start()

    def submit(self, item: In) -> asyncio.Future[Out]:
        future: Future[Out] = Future()
        self._waiting.put(_Job(item, future, time.monotonic()))
        return asyncio.wrap_future(future)

    def close(self) -> None:
        """Finishes the work that is waiting, then stops the workers."""
        self._waiting.put(None)
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        while batch := self._collect():
            batch = [job for job in batch if job.future.set_running_or_notify_cancel()]
            if batch:
                self._run_batch(batch)
            del batch  # an idle worker must not hold on to uploads

    def _collect(self) -> list[_Job[In, Out]]:
        """Waits for the next batch, which is empty only once the batcher is closed."""
        batch: list[_Job[In, Out]] = []
        with self._collecting, suppress(Empty):
            while len(batch) < self._size:
                timeout = None
                if batch:
                    deadline = batch[0].arrived_at + self._wait_seconds
                    timeout = max(0, deadline - time.monotonic())
                job = self._waiting.get(timeout=timeout)
                if job is None:
                    self._waiting.put(None)  # for the next worker
                    break
                batch.append(job)
        return batch

    def _run_batch(self, batch: Sequence[_Job[In, Out]]) -> None:
        try:
            outcomes = self._run([job.item for job in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
            else:  # run each alone, so that the error costs only the input that caused it
                for job in batch:
                    self._run_batch([job])
        else:
            for job, outcome in zip(batch, outcomes, strict=True):
                job.future.set_result(outcome)
