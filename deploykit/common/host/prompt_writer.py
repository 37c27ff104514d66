"""Writes lines that a reader sees at once, without a system call for each of them."""

import threading
import time
from contextlib import suppress
from typing import IO, AnyStr, Generic

_MAX_DELAY_SECONDS = 0.02


class PromptWriter(Generic[AnyStr]):
    """What is written reaches the file within a fiftieth of a second, even if nothing follows it."""

    def __init__(self, file: IO[AnyStr]) -> None:
        self._file: IO[AnyStr] = file
        self._lock = threading.Lock()
        self._flushed_at = 0.0
        self._is_scheduled = False

    def write(self, text: AnyStr) -> None:
        with self._lock:
            self._file.write(text)
            if self._is_scheduled:
                return
            if time.monotonic() - self._flushed_at > 2 * _MAX_DELAY_SECONDS:  # lines are rare, so none need wait
                self._flush()
                return
            self._is_scheduled = True
        threading.Timer(_MAX_DELAY_SECONDS, self._flush_later).start()

    def flush(self) -> None:
        with self._lock:
            self._flush()

    def _flush(self) -> None:
        self._is_scheduled = False
        self._file.flush()
        self._flushed_at = time.monotonic()

    def _flush_later(self) -> None:
        with suppress(OSError, ValueError):  # the writer's own next flush meets the same error
            self.flush()
