"""Listens, reloads on SIGHUP, and drains when it is told to stop."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from deploykit.common.host.hangups import take_hangup
from deploykit.errors import DeploykitError
from deploykit.runtime.serving.app import make_app
from deploykit.runtime.serving.service import Service

log = logging.getLogger(__name__)


def bound_socket(host: str, port: int) -> socket.socket:
    """Binds a socket, but does not listen on it yet.

    A port that is in use is then reported before the model loads, and no client waits while it loads.
    """
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # on Windows this option lets a second server take a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise DeploykitError(
            f"Cannot listen on {host}, port {port}: {error.strerror}; choose another --host or --port."
        ) from error
    return listener


def warn_if_open(address: str, token: str | None) -> None:
    if token is None and not ipaddress.ip_address(address).is_loopback:
        log.warning("Anyone who can reach %s can use this server; set DEPLOYKIT_TOKEN.", address)


def run(service: Service, listener: socket.socket) -> None:
    """Serves until SIGINT or SIGTERM, then lets the requests in flight finish."""
    address, port = listener.getsockname()[:2]
    warn_if_open(address, service.settings.token)

    reloads: set[asyncio.Task[str | None]] = set()  # the event loop holds a task only weakly

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            host = f"[{address}]" if ":" in address else address
            log.info("Serving on http://%s:%d", host, port)

        async def on_tick(self, counter: int) -> bool:
            if not self.should_exit and take_hangup():
                for slot in service.slots.values():
                    reloads.add(task := asyncio.create_task(slot.reload()))
                    task.add_done_callback(reloads.discard)
            return await super().on_tick(counter)

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            service.draining = True
            super().handle_exit(sig, frame)

    config = uvicorn.Config(
        make_app(service),
        http=_protocol_with_timeouts(service.settings.header_seconds, service.settings.stall_seconds),
        ws="none",
        timeout_graceful_shutdown=service.settings.drain_seconds,
        log_level="warning",
        access_log=False,
        server_header=False,
    )
    server = Server(config)
    # For a signal that comes before uvicorn listens for it, and for the one that it raises again once it has drained.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    server.run([listener])


def _protocol_with_timeouts(header_seconds: float, stall_seconds: float) -> type[asyncio.Protocol]:
    """Returns uvicorn's HTTP protocol, with a time to send each request's headers, and one to go on reading.

    uvicorn waits for both for ever.
    """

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
