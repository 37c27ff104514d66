"""Closes connections on which no request arrives, or whose answer is not read. uvicorn waits for both for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol


def protocol_with_timeouts(header_seconds: float, stall_seconds: float) -> type[asyncio.Protocol]:
    """Returns uvicorn's HTTP protocol, with a time to send each request's headers, and one to go on reading."""

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _header_timer: asyncio.TimerHandle | None = None
        _stall_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_header_timer()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._start_header_timer()

        def connection_lost(self, error: Exception | None) -> None:
            super().connection_lost(error)
            _cancel(self._header_timer, self._stall_timer)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._stall_timer = asyncio.get_running_loop().call_later(stall_seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._stall_timer)

        def _start_header_timer(self) -> None:
            _cancel(self._header_timer)
            self._header_timer = asyncio.get_running_loop().call_later(header_seconds, self._close_unless_busy)

        def _close_unless_busy(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

    return Protocol


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()
