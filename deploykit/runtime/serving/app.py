"""The FastAPI application: `POST /predict`, health checks, metrics and the front page."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from deploykit.common.tasks.drawing import Canvas
from deploykit.errors import InputError, UsageError
from deploykit.results import Prediction, Result
from deploykit.runtime.inference.cascade import Answered, Cascade
from deploykit.runtime.serving.middleware import FrontMiddleware, error_response
from deploykit.runtime.serving.protocol import protocol_routes
from deploykit.runtime.serving.request_log import record_of
from deploykit.runtime.serving.rollout import Slot
from deploykit.runtime.serving.service import Service
from deploykit.runtime.serving.settings import RefusedError
from deploykit.runtime.serving.uploads import Upload, boundary_of, check_query, chunks, read_parts, while_connected
from deploykit.version import __version__


class ResultBody(BaseModel):
    """What `Result.to_dict` gives, for the API's description. A key that does not apply is left out."""

    input: str
    predictions: list[Prediction] = []
    embedding: list[float] = []
    values: list[float] = []
    shape: list[int] = []
    npy: str = ""
    frames: list[int] = []
    variant: str = ""
    masks: list[str] = []
    pictures: list[str] = []


class PredictQuery(BaseModel):
    """The parameters in the URL of `/predict`."""

    topk: int = Field(5, ge=1, description="How many classes to give.")
    threshold: float | None = Field(None, ge=0, le=1, description="The least score of a yes, a tag or a box.")
    mask: bool = Field(False, description="Whether a segmenter adds `masks`.")
    pictures: bool = Field(False, description="Whether a video's frames come back, with their boxes or masks.")


_PICTURE_SIDE = 480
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
    200: {
        "model": ResultBody | list[ResultBody],
        "description": "In a list, a bad file has `input` and `error` in its place.",
    },
    413: {"description": "The request is too large."},
    422: {"description": "The body cannot be read, or a parameter is wrong; `error` says why."},
    503: {"description": "The queue is full; see Retry-After."},
}


def make_app(service: Service) -> FastAPI:
    """Builds the application, which closes `service` when it shuts down."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        watched = service.slots.values() if service.settings.watch else ()
        watchers = [asyncio.create_task(slot.watch(service.settings.watch_seconds)) for slot in watched]
        yield
        for watcher in watchers:
            watcher.cancel()
        service.close()

    app = FastAPI(title="deploykit", version=__version__, lifespan=lifespan, redoc_url=None)
    app.add_middleware(FrontMiddleware, service=service)
    app.include_router(protocol_routes(service))
    page = files("deploykit.runtime.serving").joinpath("page.html").read_text("utf-8")

    @app.exception_handler(RefusedError)
    async def refuse(request: Request, error: RefusedError) -> Response:
        return error_response(request.scope, error.status, str(error))

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        return error_response(request.scope, 422, f"{problem['loc'][-1]}: {problem['msg']}.")

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        response = error_response(request.scope, error.status_code, f"{error.detail}.")
        response.headers.update(error.headers or {})  # such as `Allow` for a wrong method
        return response

    @app.post("/predict", openapi_extra={"requestBody": _PREDICT_BODY}, responses=_PREDICT_RESPONSES)
    async def predict(request: Request, query: Annotated[PredictQuery, Query()]) -> Response:
        """Returns the result for a photo or video that is the body, or a list of them for multipart files.

        With `mask`, a segmenter adds `masks`: a PNG in base64 for the photo, or for each sampled frame. The headers
        `X-Model-Name` and `X-Model-Version` say what answered.
        """
        return await _predict(request, service, service.slot(), query)

    @app.post("/models/{name}/predict", openapi_extra={"requestBody": _PREDICT_BODY}, responses=_PREDICT_RESPONSES)
    async def predict_by_name(name: str, request: Request, query: Annotated[PredictQuery, Query()]) -> Response:
        """Answers as `/predict` does, which is the first model's."""
        return await _predict(request, service, service.slot(name), query)

    @app.get("/models")
    async def models() -> Response:
        """Lists what each name serves now. `load_error` says why its last load failed, and is null if it did not."""
        return JSONResponse([slot.current.describe() | {"load_error": slot.failure} for slot in service.slots.values()])

    @app.get("/health/live")
    @app.get("/v2/health/live", tags=["Open Inference Protocol"])
    async def live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/health/ready")
    @app.get("/v2/health/ready", tags=["Open Inference Protocol"])
    async def ready() -> Response:
        """Says ready unless the server is stopping. The port opens only once the model has passed its self-check."""
        if service.draining:
            return JSONResponse({"ready": False}, 503)
        return JSONResponse({"ready": True})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def front_page() -> Response:
        return HTMLResponse(page)

    return app


async def _predict(request: Request, service: Service, slot: Slot, query: PredictQuery) -> Response:
    check_query(request, PredictQuery.model_fields)
    boundary, record = boundary_of(request), record_of(request.scope)
    with ExitStack() as cleanup:
        uploads = await _receive_uploads(request, boundary, service, cleanup)
        record.inputs = [upload.name for upload in uploads]
        with slot.hold(record) as model:
            try:
                cascade = model.cascade.with_threshold(query.threshold)
            except UsageError as error:
                raise RefusedError(422, str(error)) from error

            def as_json(upload: Upload, answered: Answered) -> bytes:
                (result,) = cascade.results([upload.name], [answered], query.topk)
                fields = result.to_dict()
                if query.mask and cascade.task.has_masks:
                    fields["masks"] = [base64.b64encode(png).decode() for png in cascade.task.masks_as_png(result)]
                if query.pictures and cascade.task.draws and result.frames:
                    fields["pictures"] = _drawn_frames(cascade, upload, result)
                text = _as_json(fields)
                request.state.allowance.take(len(text))
                return text

            outcomes = await while_connected(request, model.answer(uploads, as_json, record, query.threshold))

    errors = [outcome for outcome in outcomes if isinstance(outcome, InputError)]
    record.error = str(errors[0]) if errors else None
    if errors and not boundary:
        refusal = errors[0].to_dict()
        if request.headers.get("user-agent", "").startswith("curl/"):  # its -d drops a file's line ends
            refusal["hint"] = "With curl, send a file as --data-binary @FILE."
        return JSONResponse(refusal, 422)
    body = b",".join(_as_json(each.to_dict()) if isinstance(each, InputError) else each for each in outcomes)
    return Response(b"[%b]" % body if boundary else body, media_type="application/json")


def _drawn_frames(cascade: Cascade, upload: Upload, result: Result) -> list[str]:
    """Decodes the sampled frames again, and returns each with what was found, as a JPEG in base64."""
    from deploykit.runtime.media.video import Video  # PyAV is slow to import

    video = Video(upload.source, cascade.frontend.limits, lambda frame: Canvas(frame.as_shown(), _PICTURE_SIDE))
    canvases, _ = video.sample(lambda _: result.frames or ())
    for position, canvas in enumerate(canvases):
        cascade.task.draw(canvas, result, position)
    return [canvas.in_base64() for canvas in canvases]


def _as_json(fields: dict[str, object]) -> bytes:
    return json.dumps(fields, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


async def _receive_uploads(
    request: Request, boundary: bytes | None, service: Service, cleanup: ExitStack
) -> list[Upload]:
    """Reads the request's files. Each holds a place in the queue until `cleanup` closes."""
    uploads: list[Upload] = []
    cleanup.enter_context(service.budgets.inputs.take())  # the first file's place, taken before anything is read

    def begin_upload(name: str) -> Upload:
        if uploads:
            cleanup.enter_context(service.budgets.inputs.take(held=len(uploads)))
        uploads.append(Upload(name, cleanup))
        return uploads[-1]

    body = chunks(request, service.settings.max_upload_bytes, service.settings)
    if boundary:
        await read_parts(body, boundary, begin_upload, PredictQuery.model_fields)
    else:
        upload = begin_upload("<body>")
        async for chunk in body:
            upload.write(chunk)
    if not uploads:
        raise RefusedError(400, "The multipart request holds no file; with curl, write -F files=@photo.jpg.")
    return uploads
