"""Closes connections on which no request arrives. uvicorn waits for a request's headers without any limit."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol


def protocol_with_header_timeout(seconds: float) -> type[asyncio.Protocol]:
    """Returns uvicorn's HTTP protocol, changed to give a client `seconds` to send each request's headers."""

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _header_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_header_timer()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._start_header_timer()

        def connection_lost(self, error: Exception | None) -> None:
            super().connection_lost(error)
            self._stop_header_timer()

        def _start_header_timer(self) -> None:
            self._stop_header_timer()
            self._header_timer = asyncio.get_running_loop().call_later(seconds, self._close_unless_busy)

        def _stop_header_timer(self) -> None:
            if self._header_timer:
                self._header_timer.cancel()

        def _close_unless_busy(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

    return Protocol
