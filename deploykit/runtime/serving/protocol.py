"""The routes of the Open Inference Protocol. One model takes files, and another ready pixels."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from deploykit.common.core.geometry import Framing
from deploykit.common.core.inputs import INPUT_NAME
from deploykit.common.core.outputs import finite_rows
from deploykit.common.core.tensor_names import DECISIONS_NAME, ENCODED_NAME, network_name
from deploykit.common.tasks.base import Answer, Task
from deploykit.errors import InputError, UsageError
from deploykit.runtime.inference.cascade import Answered, Cascade
from deploykit.runtime.serving import tensors
from deploykit.runtime.serving.budgets import Allowance
from deploykit.runtime.serving.request_log import record_of
from deploykit.runtime.serving.responses import Row, respond
from deploykit.runtime.serving.served_model import ServedModel
from deploykit.runtime.serving.service import Service
from deploykit.runtime.serving.settings import RefusedError, ServerSettings
from deploykit.runtime.serving.uploads import Upload, check_query, read_body, while_connected
from deploykit.version import __version__

_LARGEST_BYTES = 64 * 10**6  # these requests are held in memory
_LARGEST_LOAD_BYTES = 10_000
_EMPTY_LOAD_REQUESTS = (b"", b"{}", b'{"parameters":{}}')


def protocol_routes(service: Service) -> APIRouter:
    """Builds the routes under /v2, other than the server's health checks."""
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    slots = {own: slot for key, slot in service.slots.items() for own in (key, network_name(key))}

    @contextmanager
    def holding(name: str, request: Request) -> Iterator[ServedModel]:
        if name not in slots or request.path_params.get("version", "1") != "1":
            raise RefusedError(404, f"There is no such model; there is version 1 of {' and of '.join(slots)}.")
        with slots[name].hold(record_of(request.scope)) as served:
            yield served

    @router.get("")
    @router.get("/", include_in_schema=False)  # as the protocol's OpenAPI file writes it
    async def server_metadata() -> dict[str, Any]:
        return {"name": "deploykit", "version": __version__, "extensions": ["binary_tensor_data", "classification"]}

    async def model_metadata(name: str, request: Request) -> dict[str, Any]:
        with holding(name, request) as served:
            shapes = _output_shapes(name, served).items()
            return {
                "name": name,
                "versions": ["1"],
                "platform": "deploykit",
                "inputs": [_input_of(name, served)],
                "outputs": [{"name": output, "datatype": "FP32", "shape": [-1, *shape]} for output, shape in shapes],
                "properties": {"network": served.cascade.manifest.model.name, "bundle_version": served.version},
            }

    async def model_ready(name: str, request: Request) -> dict[str, Any]:
        with holding(name, request):
            return {"name": name, "ready": True}

    async def infer(name: str, request: Request) -> Response:
        check_query(request)
        allowance: Allowance = request.state.allowance
        # The first row's place is taken before anything is read.
        with holding(name, request) as served, service.budgets.inputs.take():
            message, binary = await _read_message(request, _input_of(name, served), service.settings)
            outputs = _checked_outputs(message, name, served)
            try:
                cascade = served.cascade.with_threshold(message.parameters.threshold)
            except UsageError as error:
                raise RefusedError(400, str(error)) from error
            (tensor,) = message.inputs
            run = _run_on_files if name == served.name else _run_on_pixels
            with service.budgets.inputs.take(tensor.shape[0] - 1, held=1):
                rows, parameters = await while_connected(request, run(served, cascade, tensor, binary, request))
            about: dict[str, Any] = {"model_name": name, "model_version": "1"}
            if message.id is not None:
                about["id"] = message.id
            about["parameters"] = {"bundle_version": served.version} | parameters
            labels = cascade.manifest.classes.labels
            body, headers = await run_in_threadpool(respond, message, outputs, rows, labels, about, allowance)
        return Response(body, headers=headers)

    @router.post("/repository/models/{name}/load")
    async def load(name: str, request: Request) -> dict[str, str]:
        """Loads the bundle that this name was given at the start anew. It answers once that version serves."""
        check_query(request)
        slot = service.slot(name)
        body = await read_body(request, _LARGEST_LOAD_BYTES, service.settings)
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


def _input_of(name: str, served: ServedModel) -> dict[str, Any]:
    """Returns the name, datatype and shape of the only input, as the model's metadata gives them."""
    if name == served.name:
        return {"name": ENCODED_NAME, "datatype": "BYTES", "shape": [-1]}
    spec = served.cascade.manifest.input
    return {"name": INPUT_NAME, "datatype": tensors.DATATYPES[spec.dtype], "shape": [-1, *spec.shape]}


def _output_shapes(name: str, served: ServedModel) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each output without the batch. The model that takes pixels also gives the network's own."""
    raw = () if name == served.name else served.cascade.manifest.outputs
    return {output.name: output.shape for output in raw} | served.cascade.task.served


async def _read_message(
    request: Request, taken: dict[str, Any], settings: ServerSettings
) -> tuple[tensors.InferenceRequest, bytes]:
    body = await read_body(request, min(_LARGEST_BYTES, settings.max_upload_bytes), settings)
    header_length = request.headers.get(tensors.HEADER_LENGTH)
    if header_length == "0":
        return tensors.parse_raw(body, taken)
    return await run_in_threadpool(tensors.parse, body, header_length)


def _checked_outputs(message: tensors.InferenceRequest, name: str, served: ServedModel) -> list[tensors.Output]:
    """Returns the outputs to give: those that are named, or else all, with `decisions` only beside a threshold."""
    taken, shapes = _input_of(name, served)["name"], _output_shapes(name, served)
    wants_unknown_output = any(output.name not in shapes for output in message.outputs)
    if message.inputs[0].name != taken or wants_unknown_output:
        raise RefusedError(400, f"{name} takes {taken} and gives {' and '.join(shapes)}.")
    if not served.cascade.task.scores_classes and any(output.parameters.classification for output in message.outputs):
        raise RefusedError(400, f"{name} gives no score for each class; leave out `classification`.")
    has_threshold = message.parameters.threshold is not None
    usual = [output for output in shapes if output != DECISIONS_NAME or has_threshold]
    return message.outputs or [tensors.Output(name=output) for output in usual]


def _row_of(task: Task, answer: Answer, allowance: Allowance) -> Row:
    try:
        row = task.as_tensors(answer)
    except UsageError as error:
        raise RefusedError(400, str(error)) from error
    allowance.take(sum(values.nbytes for values in row.values()))
    return row


async def _run_on_files(
    served: ServedModel, cascade: Cascade, tensor: tensors.Input, binary: bytes, request: Request
) -> tuple[list[Row], dict[str, str]]:
    """Returns each input's tensors, and the response's parameters. `cascade` has the request's threshold."""

    def keep(_: Upload, answered: Answered) -> tuple[Row, str]:
        return _row_of(cascade.task, answered.answer, request.state.allowance), answered.variant

    rows, variants = [], []
    with ExitStack() as cleanup:
        uploads = []
        for number, data in enumerate(await run_in_threadpool(tensors.files, tensor, binary)):
            uploads.append(Upload(f"row {number}", cleanup))
            uploads[-1].write(data)
        for outcome in await served.answer(uploads, keep, record_of(request.scope), cascade.manifest.meaning.threshold):
            if isinstance(outcome, InputError):  # a tensor has no place for one row's error
                raise RefusedError(400, str(outcome))
            rows.append(outcome[0])
            variants.append(outcome[1])
    if len(cascade.manifest.variants) == 1:
        return rows, {}
    return rows, {"variants": ",".join(variants)}  # the protocol allows no list here


async def _run_on_pixels(
    served: ServedModel, cascade: Cascade, tensor: tensors.Input, binary: bytes, request: Request
) -> tuple[list[Row], dict[str, str]]:
    task, spec, allowance = cascade.task, cascade.manifest.input, request.state.allowance
    if tuple(tensor.shape[1:]) != spec.shape:
        raise RefusedError(400, f"{tensor.name} must have the shape {[-1, *spec.shape]}, not {tensor.shape}.")
    pixels = await run_in_threadpool(tensors.numbers, tensor, binary, spec.dtype)
    allowance.take(len(pixels) * sum(4 * prod(output.shape) for output in cascade.manifest.outputs))
    each_input = await served.outputs(pixels)

    def rows() -> Iterator[Row]:
        for outputs in each_input:
            if not finite_rows(outputs).all():
                raise RefusedError(400, "The network's output is not finite for this input.")
            answer = task.merge(task.answers(outputs), [Framing.of_input(spec)])
            yield {**{name: values[0] for name, values in outputs.items()}, **_row_of(task, answer, allowance)}

    return await run_in_threadpool(lambda: list(rows())), {}
