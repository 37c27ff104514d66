"""The page of `deploykit review`. It is served on loopback until the verdict is decided."""

import logging
import os
import sys
import webbrowser
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

from deploykit.common.bundle.manifest import OUTCOMES
from deploykit.common.tasks.drawing import Canvas
from deploykit.errors import DeploykitError
from deploykit.runtime.checks.report import picture_of
from deploykit.runtime.checks.review import Review
from deploykit.runtime.serving.server import bound_socket

log = logging.getLogger(__name__)

_LONGEST_SIDE = 1600


def ask(review: Review, answers: Path, port: int) -> None:
    """Serves the page until no label is wanted any more."""
    app = FastAPI(openapi_url=None)
    server = uvicorn.Server(uvicorn.Config(app, ws="none", log_level="warning", timeout_graceful_shutdown=2))

    @app.middleware("http")
    async def only_our_page(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        """Another site can send a request here, or point its own name here. A browser names it in both cases."""
        own = f"http://{request.headers.get('host')}"
        if request.url.hostname not in ("127.0.0.1", "localhost") or request.headers.get("origin", own) != own:
            return JSONResponse({"error": "Only the review's own page may ask."}, 403)
        response = await call_next(request)
        response.headers.update(
            {"X-Frame-Options": "DENY", "Cross-Origin-Resource-Policy": "same-origin", "Cache-Control": "no-store"}
        )
        return response

    @app.exception_handler(DeploykitError)
    async def refuse(_: Request, error: Exception) -> Response:
        return JSONResponse({"error": str(error)}, 422)

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(files("deploykit.runtime.serving").joinpath("review.html").read_bytes())

    @app.get("/next")
    async def next_question() -> dict[str, Any]:
        if waiting := review.waiting():
            progress = f"{len(review.labels)} answered, and at most {len(waiting)} to go."
            return {
                "cells": review.questions[waiting[0]],
                "progress": progress,
                "tags": review.task.label_kind == "tags",
                "has_others": review.task.label_kind == "tags" or len(review.task.classes.labels) > 2,
            }
        server.should_exit = True
        return {"outcome": OUTCOMES[review.judge()[0].verdict]}

    @app.post("/answer")
    async def answer(name: Annotated[str, Body()], label: Annotated[str, Body(max_length=10_000)]) -> dict[str, Any]:
        review.answer(answers, name, label)
        return await next_question()

    @app.get("/image")
    def image(name: str) -> Response:
        picture = picture_of(review.frontend, review.data[review.asked(name)])
        return Response(Canvas(picture, _LONGEST_SIDE).as_jpeg(quality=95), media_type="image/jpeg")

    with bound_socket("127.0.0.1", port) as listener:
        listener.listen()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        log.info("Open %s to label the inputs. Each answer is saved at once, so you may stop and go on later.", address)
        has_screen = sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
        if has_screen and sys.stderr.isatty():
            webbrowser.open(address)
        server.run([listener])
