"""The routes, and what stands in front of them all."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deploykit.errors import InputError, shortened
from deploykit.results import Result
from deploykit.serving.protocol import protocol_routes
from deploykit.serving.service import Service
from deploykit.serving.settings import RefusedError
from deploykit.serving.uploads import BODY_NAME, Upload, boundary_of, chunks, read_parts, while_connected
from deploykit.version import __version__

log = logging.getLogger(__name__)

# They say nothing of the model or its inputs, and a browser or an orchestrator's probe cannot send a token.
_WITHOUT_TOKEN = ("/", "/docs", "/openapi.json", "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready")
_FILE = {"type": "string", "format": "binary"}
_PREDICT_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"files": {"type": "array", "items": _FILE}}}
        },
        "application/octet-stream": {"schema": _FILE},
    },
}
_PREDICT_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": Result | list[Result], "description": "In a list, a bad file has `input` and `error` in its place."},
    413: {"description": "The request is too large."},
    422: {"description": "The body cannot be read, or `topk` is wrong; `error` says why."},
    503: {"description": "The queue is full; see Retry-After."},
}


def make_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    app = FastAPI(title="deploykit", version=__version__, lifespan=lifespan, redoc_url=None)
    app.add_middleware(_Front, service=service)
    app.include_router(protocol_routes(service))
    page, settings = files("deploykit.serving").joinpath("page.html").read_text("utf-8"), service.settings

    @app.exception_handler(RefusedError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(RequestValidationError)
    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            return _error(422, f"{error.errors()[0]['loc'][-1]}: {error.errors()[0]['msg']}.")
        if isinstance(error, HTTPException):
            return _error(error.status_code, f"{error.detail}.")
        assert isinstance(error, RefusedError)
        return _error(error.status, str(error))

    @app.post("/predict", openapi_extra={"requestBody": _PREDICT_BODY}, responses=_PREDICT_RESPONSES)
    async def predict(request: Request, topk: Annotated[int, Query(ge=1)] = 5) -> Response:
        """The best classes for a photo or video that is the body, or a list of them for multipart files."""
        boundary, uploads = boundary_of(request), list[Upload]()
        with ExitStack() as cleanup:
            cleanup.enter_context(service.places.take())  # before anything is read

            def begin(name: str) -> Upload:
                cleanup.enter_context(service.places.take(int(bool(uploads)), held=len(uploads)))
                uploads.append(Upload(name, cleanup))
                return uploads[-1]

            body = chunks(request, settings.max_upload_bytes, settings)
            if boundary:
                await read_parts(body, boundary, begin)
            else:
                whole = begin(BODY_NAME)
                async for chunk in body:
                    whole.write(chunk)
            if not uploads:
                raise RefusedError(400, "The multipart request holds no file; with curl, write -F files=@photo.jpg.")
            outcomes = await while_connected(request, service.answer(uploads))
        lines = [
            (
                outcome if isinstance(outcome, InputError) else service.cascade.result(upload.name, outcome, topk)
            ).to_dict()
            for upload, outcome in zip(uploads, outcomes, strict=True)
        ]
        return JSONResponse(lines) if boundary else JSONResponse(lines[0], 422 if "error" in lines[0] else 200)

    @app.get("/health/live")
    @app.get("/v2/health/live", tags=["Open Inference Protocol"])
    async def live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/health/ready")
    @app.get("/v2/health/ready", tags=["Open Inference Protocol"])
    async def ready() -> Response:
        """The port opens only once the model has passed its self-check. Not ready means that it is stopping."""
        return JSONResponse({"ready": not service.draining}, 503 if service.draining else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def front_page() -> Response:
        return HTMLResponse(page)

    return app


def _error(status: int, message: str) -> Response:
    headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return JSONResponse({"error": shortened(message, 500)}, status, headers)


class _Front:
    """Checks the token, counts the request, and answers a fault of ours in the usual form."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, status = time.perf_counter(), 0
        if scope["method"] == "HEAD":  # answered as a GET, whose body uvicorn then leaves out
            scope = {**scope, "method": "GET"}

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            allowed = scope["path"] in _WITHOUT_TOKEN or self._has_token(scope)
            await (self._app if allowed else _error(401, "Send the token as `Authorization: Bearer TOKEN`."))(
                scope, receive, noting
            )
        except asyncio.CancelledError:  # the time to drain has run out
            if not status:
                await _error(503, "The server is stopping; try again.")(scope, receive, noting)
        except Exception as error:
            log.exception("A request failed: %s: %s", type(error).__name__, error)
            if not status:
                await _error(500, "The server failed on this request; its log has the cause.")(scope, receive, noting)
        route = getattr(scope.get("route"), "path", "other")  # never the client's own text, which has no bound
        self._service.requests.labels(route, status).inc()
        self._service.seconds.labels(route).observe(time.perf_counter() - start)

    def _has_token(self, scope: Scope) -> bool:
        if (token := self._service.settings.token) is None:
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return bool(scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token.encode()))
