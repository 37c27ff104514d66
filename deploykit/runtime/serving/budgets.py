"""Bounds what all requests hold together: places in the queue, bytes of bodies and answers, and pixels decoded.

A request that could never fit is refused with 413, and one that does not fit for now with 503.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from deploykit.common.host.cpu import cores
from deploykit.common.host.memory import trim_heaps
from deploykit.runtime.serving.settings import RefusedError, ServerSettings

_UNCOUNTED_BYTES = 10**6  # of each request, so that small ones go on while large ones fill the budget
_UNCOUNTED_PIXELS = 4 * 10**6  # likewise; the number of workers bounds these
_PIXELS_FOR_A_CORE = 13 * 10**6  # a phone's usual photo


class Budgets:
    """What the requests to all models share."""

    def __init__(self, settings: ServerSettings) -> None:
        self.inputs = Places(settings.max_queue, "inputs")
        self.videos = Places(settings.max_videos, "videos")
        self.pixels = PixelBudget(cores())
        self.max_bytes = settings.max_in_flight_bytes
        self.bytes_taken = 0
        """In memory or on disk. Each request's `Allowance` counts its own, under `lock`."""
        self.lock = threading.Lock()


class Places:
    """Counts the places that are taken in a queue. It has no lock, so use it from the event loop only."""

    def __init__(self, count: int, what: str) -> None:
        self.count = count
        self.what = what
        self.taken = 0

    @contextmanager
    def take(self, wanted: int = 1, held: int = 0) -> Iterator[None]:
        """Holds `wanted` places during the block, for a request that already has `held` of them."""
        if held + wanted > self.count:
            raise RefusedError(413, f"A request may hold up to {self.count} {self.what}.")
        if self.taken + wanted > self.count:
            raise RefusedError(503, f"The queue of {self.what} is full; try again.")
        self.taken += wanted
        try:
            yield
        finally:
            self.taken -= wanted


class Allowance:
    """One request's part of the budget. Any thread may take from it. Routes find it as `request.state.allowance`."""

    def __init__(self, budget: Budgets) -> None:
        self._budget = budget
        self._size = 0
        self._taken = 0
        self._closed = False

    def take(self, size: int, to_come: int = 0) -> None:
        """Counts `size` more bytes. There must also be room for those `to_come`, but none is set aside for them."""
        budget = self._budget
        with budget.lock:
            if self._closed:  # its client has left, and a worker is still finishing
                return
            needed = max(0, self._size + size + to_come - _UNCOUNTED_BYTES)
            if needed > budget.max_bytes:
                raise RefusedError(
                    413,
                    f"The request and its answer take over {budget.max_bytes:,} bytes; send fewer or smaller inputs at "
                    "a time, or start the server with a larger --max-in-flight-mb.",
                )
            if budget.bytes_taken - self._taken + needed > budget.max_bytes:
                raise RefusedError(503, "The server holds as many bytes as it may; try again.")
            self._size += size
            self._count(max(0, self._size - _UNCOUNTED_BYTES))

    def close(self) -> None:
        with self._budget.lock:
            self._closed = True
            self._count(0)

    def _count(self, taken: int) -> None:
        self._budget.bytes_taken += taken - self._taken
        self._taken = taken


class PixelBudget:
    """Makes large photos take turns. A small file can hold one, and it takes ten bytes for each pixel to decode."""

    def __init__(self, cores: int) -> None:
        self._size = cores * _PIXELS_FOR_A_CORE
        self._taken = 0
        self._freed = threading.Condition()
        self._first_in_line = threading.Lock()  # or smaller photos could overtake a large one for ever

    @contextmanager
    def take(self, pixels: int) -> Iterator[None]:
        """Waits until there is room, and holds it during the block. What is larger than the budget runs alone."""
        if pixels <= _UNCOUNTED_PIXELS:
            yield
            return
        is_large = pixels > _PIXELS_FOR_A_CORE
        pixels = min(pixels, self._size)
        with self._first_in_line, self._freed:
            self._freed.wait_for(lambda: self._taken + pixels <= self._size)
            self._taken += pixels
        try:
            yield
        finally:
            if is_large:
                trim_heaps()
            with self._freed:
                self._taken -= pixels
                self._freed.notify()
