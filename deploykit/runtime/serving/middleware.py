"""What every request passes through: the token check, the budget of bytes, the metrics, the log, and JSON errors."""

import asyncio
import hmac
import logging
import time
from contextlib import closing

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deploykit.errors import shortened
from deploykit.runtime.serving.budgets import Allowance
from deploykit.runtime.serving.request_log import record_of
from deploykit.runtime.serving.service import Service

log = logging.getLogger(__name__)

# These paths say nothing of the model or its inputs, and a browser or an orchestrator's probe cannot send a token.
_WITHOUT_TOKEN = ("/", "/docs", "/openapi.json", "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready")
_HEADERS_BY_STATUS = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
_BYTES_SENT_AT_ONCE = 2**18


def error_response(scope: Scope, status: int, message: str) -> Response:
    record_of(scope).error = message
    return JSONResponse({"error": shortened(message, 500)}, status, _HEADERS_BY_STATUS.get(status))


async def _send_in_pieces(message: Message, send: Send) -> None:
    """Keeps a large answer in its request's budget until the client has read it. uvicorn would buffer it whole."""
    body = message.get("body", b"")
    last = max(0, len(body) - 1) // _BYTES_SENT_AT_ONCE * _BYTES_SENT_AT_ONCE
    for start in range(0, last, _BYTES_SENT_AT_ONCE):
        await send({**message, "body": bytes(body[start : start + _BYTES_SENT_AT_ONCE]), "more_body": True})
        await asyncio.sleep(0)  # `send` lets others run only while the client lags
    await send({**message, "body": bytes(body[last:])} if body else message)


class FrontMiddleware:
    """Checks the token, counts and logs the request, and turns an unexpected exception into a JSON error."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start = time.perf_counter()
        status = 0  # until a response has begun
        record, as_received = record_of(scope), scope
        if scope["method"] == "HEAD":  # answered as a GET, whose body uvicorn then leaves out
            scope = {**scope, "method": "GET"}

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *record.headers()]
            await _send_in_pieces(message, send)

        async def refuse(code: int, message: str) -> None:
            await error_response(scope, code, message)(scope, receive, send_and_note_status)

        try:
            if scope["path"] in _WITHOUT_TOKEN or self._has_token(scope):
                with closing(Allowance(self._service.budgets)) as allowance:
                    Request(scope).state.allowance = allowance
                    await self._app(scope, receive, send_and_note_status)
            else:
                await refuse(401, "Send the token as `Authorization: Bearer TOKEN`.")
        except asyncio.CancelledError:  # the time to drain has run out
            if not status:
                await refuse(503, "The server is stopping; try again.")
        except Exception as error:
            log.exception("The request %s failed: %s: %s", record.id, type(error).__name__, error)
            if not status:
                await refuse(500, "The server failed on this request; its log has the cause.")
        route = getattr(scope.get("route"), "path", "other")  # never the client's own text, which has no bound
        seconds = time.perf_counter() - start
        self._service.metrics.requests.labels(route, status).inc()
        self._service.metrics.seconds.labels(route).observe(seconds)
        self._service.log.write(as_received, status, seconds)

    def _has_token(self, scope: Scope) -> bool:
        token = self._service.settings.token
        if token is None:
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return bool(scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token.encode()))
