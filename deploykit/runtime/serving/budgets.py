"""Bounds what all requests hold together: the bytes of their bodies and answers, and the pixels being decoded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Scope

from deploykit.common.host.memory import trim_heaps
from deploykit.runtime.serving.settings import RefusedError

_UNCOUNTED_BYTES = 10**6  # of each request, so that small ones go on while large ones fill the budget
_UNCOUNTED_PIXELS = 4 * 10**6  # likewise; the number of workers bounds these
_PIXELS_FOR_A_CORE = 13 * 10**6  # a phone's usual photo
_SCOPE_KEY = "deploykit.allowance"


class ByteBudget:
    """The bytes that requests may hold at once, in memory or on disk."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.taken = 0
        self.lock = threading.Lock()


class Allowance:
    """One request's part of the budget. Any thread may take from it, and `allowance_of` finds it."""

    def __init__(self, budget: ByteBudget, scope: Scope) -> None:
        scope[_SCOPE_KEY] = self
        self._budget = budget
        self._size = 0
        self._taken = 0
        self._closed = False

    def take(self, size: int, to_come: int = 0) -> None:
        """Counts `size` more bytes. There must also be room for those `to_come`, but none is set aside for them.

        Raises:
            RefusedError: 413 if the request could never fit, or 503 if the budget is full for now.
        """
        budget = self._budget
        with budget.lock:
            if self._closed:  # its client has left, and a worker is still finishing
                return
            needed = max(0, self._size + size + to_come - _UNCOUNTED_BYTES)
            if needed > budget.size:
                raise RefusedError(
                    413,
                    f"The request and its answer take over {budget.size:,} bytes; send fewer or smaller inputs at "
                    "a time, or start the server with a larger --max-in-flight-mb.",
                )
            if budget.taken - self._taken + needed > budget.size:
                raise RefusedError(503, "The server holds as many bytes as it may; try again.")
            self._size += size
            self._count(max(0, self._size - _UNCOUNTED_BYTES))

    def close(self) -> None:
        with self._budget.lock:
            self._closed = True
            self._count(0)

    def _count(self, taken: int) -> None:
        self._budget.taken += taken - self._taken
        self._taken = taken


def allowance_of(scope: Scope) -> Allowance:
    allowance: Allowance = scope[_SCOPE_KEY]
    return allowance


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
