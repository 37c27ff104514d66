"""The routes of the Open Inference Protocol. One model takes files, and another ready pixels."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from starlette.concurrency import run_in_threadpool

from deploykit.core.geometry import Framing
from deploykit.core.inputs import INPUT_NAME
from deploykit.core.outputs import Outputs, finite_rows
from deploykit.core.tensor_names import ENCODED_NAME, network_name
from deploykit.errors import InputError, UsageError
from deploykit.serving import tensors
from deploykit.serving.request_log import record_of
from deploykit.serving.served_model import ServedModel
from deploykit.serving.service import Service
from deploykit.serving.settings import RefusedError, ServerSettings
from deploykit.serving.uploads import Upload, chunks, while_connected
from deploykit.version import __version__

_LARGEST_BYTES = 64 * 10**6  # these requests are held in memory
_LARGEST_LOAD_BYTES = 10_000
_EMPTY_LOAD_REQUESTS = (b"", b"{}", b'{"parameters":{}}')


class _Inferred(NamedTuple):
    outputs: Outputs
    parameters: dict[str, str]
    """What the response says beside its tensors."""


@dataclass(frozen=True)
class _Model:
    input: dict[str, Any]
    """The name, datatype and shape of the only input, as the model's metadata gives them."""
    output_shapes: dict[str, tuple[int, ...]]
    """For the name of each output, its shape without the batch."""
    run: Callable[[ServedModel, tensors.Input, bytes], Awaitable[_Inferred]]


def protocol_routes(service: Service) -> APIRouter:
    """Builds the routes under /v2, other than the server's health checks."""
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    slots = {own: slot for key, slot in service.slots.items() for own in (key, network_name(key))}

    @contextmanager
    def holding(name: str, request: Request) -> Iterator[tuple[ServedModel, _Model]]:
        if name not in slots or request.path_params.get("version", "1") != "1":
            raise RefusedError(404, f"There is no such model; there is version 1 of {' and of '.join(slots)}.")
        with slots[name].hold(record_of(request.scope)) as served:
            yield served, _models(served)[name]

    @router.get("")
    @router.get("/", include_in_schema=False)  # as the protocol's OpenAPI file writes it
    async def server_metadata() -> dict[str, Any]:
        return {"name": "deploykit", "version": __version__, "extensions": ["binary_tensor_data", "classification"]}

    async def model_metadata(name: str, request: Request) -> dict[str, Any]:
        with holding(name, request) as (served, model):
            shapes = model.output_shapes.items()
            return {
                "name": name,
                "versions": ["1"],
                "platform": "deploykit",
                "inputs": [model.input],
                "outputs": [{"name": output, "datatype": "FP32", "shape": [-1, *shape]} for output, shape in shapes],
                "properties": {"network": served.cascade.manifest.model.name, "bundle_version": served.version},
            }

    async def model_ready(name: str, request: Request) -> dict[str, Any]:
        with holding(name, request):
            return {"name": name, "ready": True}

    async def infer(name: str, request: Request) -> Response:
        # The first row's place is taken before anything is read.
        with holding(name, request) as (served, model), service.places.take():
            message, binary = await _read_message(request, model, service.settings)
            (tensor,) = message.inputs
            wants_unknown_output = any(output.name not in model.output_shapes for output in message.outputs)
            if tensor.name != model.input["name"] or wants_unknown_output:
                gives = " and ".join(model.output_shapes)
                raise RefusedError(400, f"{name} takes {model.input['name']} and gives {gives}.")
            gives_scores = served.cascade.task.onnx_operator is not None
            if not gives_scores and any(output.parameters.classification for output in message.outputs):
                raise RefusedError(400, f"{name} gives no score for each class; leave out `classification`.")
            with service.places.take(tensor.shape[0] - 1, held=1):
                inferred = await while_connected(request, model.run(served, tensor, binary))
        labels, parameters = served.cascade.manifest.classes.labels, {"bundle_version": served.version}
        content, headers = tensors.respond(message, name, inferred.outputs, labels, parameters | inferred.parameters)
        return Response(content, headers=headers)

    @router.post("/repository/models/{name}/load")
    async def load(name: str, request: Request) -> dict[str, str]:
        """Loads the bundle that this name was given at the start anew. It answers once that version serves."""
        slot = service.slot(name)
        body = b"".join([chunk async for chunk in chunks(request, _LARGEST_LOAD_BYTES, service.settings)])
        if b"".join(body.split()) not in _EMPTY_LOAD_REQUESTS:
            raise RefusedError(400, "A load takes no parameters; replace the bundle's files, and send an empty body.")
        failure = await slot.reload()
        with slot.hold(record_of(request.scope)) as served:
            if failure:
                raise RefusedError(400, failure)
            return served.describe()

    for path, documented in (("/models/{name}", True), ("/models/{name}/versions/{version}", False)):
        router.get(path, include_in_schema=documented)(model_metadata)
        router.get(f"{path}/ready", include_in_schema=documented)(model_ready)
        router.post(f"{path}/infer", include_in_schema=documented)(infer)
    return router


def _models(served: ServedModel) -> dict[str, _Model]:
    manifest = served.cascade.manifest
    spec = manifest.input
    files = {"name": ENCODED_NAME, "datatype": "BYTES", "shape": [-1]}
    pixels = {"name": INPUT_NAME, "datatype": tensors.DATATYPES[spec.dtype], "shape": [-1, *spec.shape]}
    answer = served.cascade.task.served
    answers = {answer.name: answer.shape}
    network_outputs = {output.name: output.shape for output in manifest.outputs}
    return {
        served.name: _Model(files, answers, _run_on_files),
        network_name(served.name): _Model(pixels, network_outputs | answers, _run_on_pixels),
    }


async def _read_message(
    request: Request, model: _Model, settings: ServerSettings
) -> tuple[tensors.InferenceRequest, bytes]:
    limit = min(_LARGEST_BYTES, settings.max_upload_bytes)
    body = b"".join([chunk async for chunk in chunks(request, limit, settings)])
    header_length = request.headers.get(tensors.HEADER_LENGTH)
    if header_length == "0":
        return tensors.parse_raw(body, model.input)
    return await run_in_threadpool(tensors.parse, body, header_length)


async def _run_on_files(served: ServedModel, tensor: tensors.Input, binary: bytes) -> _Inferred:
    with ExitStack() as cleanup:
        uploads = []
        for row, data in enumerate(tensors.files(tensor, binary)):
            upload = Upload(f"row {row}", cleanup)
            upload.write(data)
            uploads.append(upload)
        answered = []
        for outcome in await served.answer(uploads):
            if isinstance(outcome, InputError):  # a tensor has no place for one row's error
                raise RefusedError(400, str(outcome))
            answered.append(outcome)
    task = served.cascade.task
    parameters = {}
    if len(served.cascade.manifest.variants) > 1:
        parameters["variants"] = ",".join(each.variant for each in answered)  # the protocol allows no list here
    try:
        return _Inferred({task.served.name: task.as_array([each.answer for each in answered])}, parameters)
    except UsageError as error:
        raise RefusedError(400, str(error)) from error


async def _run_on_pixels(served: ServedModel, tensor: tensors.Input, binary: bytes) -> _Inferred:
    spec = served.cascade.manifest.input
    if tuple(tensor.shape[1:]) != spec.shape:
        raise RefusedError(400, f"{tensor.name} must have the shape {[-1, *spec.shape]}, not {tensor.shape}.")
    pixels = await run_in_threadpool(tensors.numbers, tensor, binary, spec.dtype)
    outputs = await served.outputs(pixels)
    if not finite_rows(outputs).all():
        raise RefusedError(400, "The network's output is not finite for this input.")
    task = served.cascade.task

    def as_array() -> NDArray[np.float32]:
        return task.as_array([task.merge([row], [Framing.of_input(spec)]) for row in task.answers(outputs)])

    return _Inferred(outputs | {task.served.name: await run_in_threadpool(as_array)}, {})
