"""The one way to stop long work on another thread.

Whoever starts the work runs it through a `Cancellation`. The work calls `stop_if_cancelled` as it goes.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Cancelled(BaseException):
    """Unwinds cancelled work. It is not an `Exception`, so that no handler takes it for a fault of the input."""


class Cancellation:
    """A switch that stops the work run through it. Cancelling it also cancels those that have it as their parent."""

    def __init__(self, parent: "Cancellation | None" = None) -> None:
        self._parent = parent
        self._cancelled = False

    def cancel(self) -> None:
        self._cancelled = True

    @property
    def cancelled(self) -> bool:
        return self._cancelled or (self._parent is not None and self._parent.cancelled)

    def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `work` on this thread. Raises Cancelled if it is stopped."""
        token = _current.set(self)
        try:
            stop_if_cancelled()
            return work(*args, **kwargs)
        finally:
            _current.reset(token)


_current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def current_cancellation() -> Cancellation | None:
    """Returns the cancellation that this thread's work runs under, for its helper threads to take as their parent."""
    return _current.get()


def stop_if_cancelled() -> None:
    cancellation = _current.get()
    if cancellation is not None and cancellation.cancelled:
        raise Cancelled
