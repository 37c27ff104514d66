"""Progress on stderr: a bar on a terminal, an occasional log line elsewhere, nothing unless logging is at INFO."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

log = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 10


@cache
def console() -> "Console":
    """Returns the console that bars are drawn on. Rich is slow to import, so it is left until it is needed."""
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(line: str, colour: str = "") -> None:
    """Prints a line on stderr. Once there is a console for bars, lines go through it too."""
    has_console = console.cache_info().currsize > 0
    if sys.stderr.isatty() and (colour or has_console):
        console().print(line, style=colour)
    else:
        print(line, file=sys.stderr, flush=True)


@contextmanager
def meter(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields a function to call with each amount of work done, and with the total if that is learned late."""
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich.markup import escape
        from rich.progress import MofNCompleteColumn, Progress

        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console(), transient=True) as bar:
            task = bar.add_task(escape(description), total=total)
            yield lambda amount, total=total: bar.update(task, advance=amount, total=total)
        return

    start = last_line = time.monotonic()
    done = 0

    def advance(amount: int, total: int | None = total) -> None:
        nonlocal done, last_line
        done += amount
        now = time.monotonic()
        if total and done and now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = now
            remaining = timedelta(seconds=round((now - start) * max(total - done, 0) / done))
            log.info("  %s: %d/%d, ETA %s", description, done, total, remaining)

    yield advance


def track(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    with meter(description, total) as advance:
        for item in items:
            yield item
            advance(1)
