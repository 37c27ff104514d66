"""The routes of the Open Inference Protocol. One model takes files, and another ready pixels."""

from contextlib import ExitStack
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from deploykit.core.inputs import INPUT_NAME
from deploykit.core.outputs import Outputs, finite_rows
from deploykit.core.tensor_names import ENCODED_NAME, SCORES_NAME, network_name
from deploykit.errors import InputError
from deploykit.serving import tensors
from deploykit.serving.service import Service
from deploykit.serving.settings import RefusedError
from deploykit.serving.uploads import Upload, chunks, while_connected
from deploykit.version import __version__

_LARGEST_BYTES = 64 * 10**6  # these requests are held in memory


def protocol_routes(service: Service) -> APIRouter:
    router, manifest = APIRouter(prefix="/v2", tags=["Open Inference Protocol"]), service.cascade.manifest
    spec, labels, settings = manifest.input, manifest.classes.labels, service.settings
    task = service.cascade.task
    models = {
        settings.name: ({"name": ENCODED_NAME, "datatype": "BYTES", "shape": [-1]}, (SCORES_NAME,)),
        network_name(settings.name): (
            {"name": INPUT_NAME, "datatype": tensors.DATATYPES[spec.dtype], "shape": [-1, *spec.shape]},
            (*(output.name for output in manifest.outputs), SCORES_NAME),
        ),
    }

    def known(name: str, request: Request) -> tuple[dict[str, Any], tuple[str, ...]]:
        if name not in models or request.path_params.get("version", "1") != "1":
            raise RefusedError(404, f"There is no such model; there is version 1 of {' and of '.join(models)}.")
        return models[name]

    @router.get("")
    @router.get("/", include_in_schema=False)  # as the protocol's OpenAPI file writes it
    async def server_metadata() -> dict[str, Any]:
        return {"name": "deploykit", "version": __version__, "extensions": ["binary_tensor_data", "classification"]}

    async def model_metadata(name: str, request: Request) -> dict[str, Any]:
        taken, given = known(name, request)
        outputs = [{"name": output, "datatype": "FP32", "shape": [-1, len(labels)]} for output in given]
        return {"name": name, "versions": ["1"], "platform": "deploykit", "inputs": [taken], "outputs": outputs}

    async def model_ready(name: str, request: Request) -> dict[str, Any]:
        known(name, request)
        return {"name": name, "ready": True}

    async def infer(name: str, request: Request) -> Response:
        taken, given = known(name, request)
        with service.places.take():
            limit = min(_LARGEST_BYTES, settings.max_upload_bytes)
            body = b"".join([chunk async for chunk in chunks(request, limit, settings)])
            header_length = request.headers.get(tensors.HEADER_LENGTH)
            if header_length == "0":
                message, binary = tensors.parse_raw(body, taken)
            else:
                message, binary = await run_in_threadpool(tensors.parse, body, header_length)
            (tensor,) = message.inputs
            if tensor.name != taken["name"] or any(output.name not in given for output in message.outputs):
                raise RefusedError(400, f"{name} takes {taken['name']} and gives {' and '.join(given)}.")
            with service.places.take(tensor.shape[0] - 1, held=1):
                answer = of_files if name == settings.name else of_pixels
                outputs = await while_connected(request, answer(tensor, binary))
        content, headers = tensors.respond(message, name, outputs, labels)
        return Response(content, headers=headers)

    async def of_files(tensor: tensors.Input, binary: bytes) -> Outputs:
        with ExitStack() as cleanup:
            uploads = []
            for row, data in enumerate(tensors.files(tensor, binary)):
                uploads.append(Upload(f"row {row}", cleanup))
                uploads[-1].write(data)
            answers = []
            for outcome in await service.answer(uploads):
                if isinstance(outcome, InputError):  # a tensor has no place for one row's error
                    raise RefusedError(400, str(outcome))
                answers.append(outcome.answer)
        return task.served_tensors(answers)

    async def of_pixels(tensor: tensors.Input, binary: bytes) -> Outputs:
        if tuple(tensor.shape[1:]) != spec.shape:
            raise RefusedError(400, f"{tensor.name} must have the shape {[-1, *spec.shape]}, not {tensor.shape}.")
        outputs = await service.outputs(await run_in_threadpool(tensors.numbers, tensor, binary, spec.dtype))
        if not finite_rows(outputs).all():
            raise RefusedError(400, "The network's output is not finite for this input.")
        return outputs | task.served_tensors(task.answers(outputs))

    for path, documented in (("/models/{name}", True), ("/models/{name}/versions/{version}", False)):
        router.get(path, include_in_schema=documented)(model_metadata)
        router.get(f"{path}/ready", include_in_schema=documented)(model_ready)
        router.post(f"{path}/infer", include_in_schema=documented)(infer)
    return router
