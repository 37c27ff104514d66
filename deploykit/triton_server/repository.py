"""Three models: DALI turns files into pixels, ONNX Runtime runs the network, and an ensemble joins the two."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx

from deploykit.bundle.graphs import ONNX_FLOAT16, ONNX_INT8_FOR_CPU, ONNX_INT8_FOR_GPU, GraphFile
from deploykit.bundle.reader import Bundle
from deploykit.core.inputs import INPUT_NAME
from deploykit.core.outputs import LOGITS
from deploykit.core.tensor_names import ENCODED_NAME, SCORES_NAME, network_name
from deploykit.errors import UsageError, explaining, writing
from deploykit.host.machine import CPU
from deploykit.media.dali import DaliFrontEnd
from deploykit.media.dali_pipeline import lacking_step
from deploykit.triton_server.preprocessing import serialized_pipeline

log = logging.getLogger(__name__)

_LABELS = "labels.txt"
_BATCHING = {"dynamic_batching": {"max_queue_delay_microseconds": 2000}}


class _Constant(str):
    """A name from one of the schema's enums, which is written without quotes."""


def write_repository(bundle: Bundle, out: Path, name: str, on_gpu: bool) -> list[str]:
    """Adds to a repository, and replaces no model in it. Returns the models' names."""
    models = _models(bundle, name, on_gpu)
    if taken := [model for model in models if (out / model).exists()]:
        raise UsageError(f"{out / taken[0]} exists and is left alone; remove it, or choose another -o or --name.")
    out.mkdir(parents=True, exist_ok=True)
    # A running Triton must never see half a model.
    with writing(out), TemporaryDirectory(prefix=".partial-", dir=out) as staging:
        for model, files in models.items():
            Path(staging, model, "1").mkdir(parents=True)
            for file, data in files.items():
                Path(staging, model, file).write_bytes(data)
        for model in models:
            Path(staging, model).rename(out / model)
    return list(models)


def _models(bundle: Bundle, name: str, on_gpu: bool) -> dict[str, dict[str, bytes]]:
    manifest, spec = bundle.manifest, bundle.manifest.input
    network, front = network_name(name), f"{name}_preprocess"
    graph = _graph(bundle, on_gpu)
    labels = "".join(" ".join(label.splitlines()) + "\n" for label in manifest.classes.labels).encode()
    pixels = _tensor(INPUT_NAME, "UINT8" if spec.dtype == "uint8" else "FP32", spec.shape)
    outputs = [
        _tensor(each, "FP32", [len(manifest.classes.labels)]) | {"label_filename": _LABELS}
        for each in (SCORES_NAME, LOGITS)
    ]
    placed = {"instance_group": [{"kind": _Constant("KIND_GPU" if on_gpu else "KIND_CPU"), "count": 1}], **_BATCHING}

    def config(model: str, **fields: Any) -> bytes:
        return "\n".join([*_text({"name": model, "max_batch_size": spec.max_batch, **fields}), ""]).encode()

    models = {
        network: {
            "config.pbtxt": config(
                network,
                backend="onnxruntime",
                input=[pixels],
                output=outputs,
                **placed,
                **_optimization(graph),
            ),
            "1/model.onnx": _with_scores(graph.file.checked_path(), manifest.make_task().onnx_operator),
            _LABELS: labels,
        }
    }
    step = lacking_step(manifest.preprocessing)
    if spec.frames or step:
        cause = "takes clips" if spec.frames else f"needs the {step}, which DALI lacks"
        log.warning("This model %s, so only %s is written, and clients must send it pixels.", cause, network)
        return models
    with explaining("The DALI pipeline cannot be written"):
        DaliFrontEnd.require(CPU)
        pipeline = serialized_pipeline(spec, manifest.preprocessing, on_gpu)
    encoded = _tensor(ENCODED_NAME, "UINT8", [-1])
    steps = [_step(front, ENCODED_NAME, [INPUT_NAME]), _step(network, INPUT_NAME, [SCORES_NAME, LOGITS])]
    return models | {
        front: {
            "config.pbtxt": config(
                front, backend="dali", input=[encoded | {"allow_ragged_batch": True}], output=[pixels], **placed
            ),
            "1/model.dali": pipeline,
        },
        name: {
            "config.pbtxt": config(
                name, platform="ensemble", input=[encoded], output=outputs, ensemble_scheduling={"step": steps}
            ),
            _LABELS: labels,
        },
    }


def _graph(bundle: Bundle, on_gpu: bool) -> GraphFile:
    if on_gpu:
        return bundle.find_graph(ONNX_INT8_FOR_GPU) or bundle.find_graph(ONNX_FLOAT16) or bundle.reference
    if bundle.manifest.quantization.float_layers:
        log.warning(
            "Triton's ONNX Runtime would quantize the layers that were left in float, so the float graph is written."
        )
        return bundle.reference
    return bundle.find_graph(ONNX_INT8_FOR_CPU) or bundle.reference


def _optimization(graph: GraphFile) -> dict[str, Any]:
    if graph.kind not in (ONNX_INT8_FOR_GPU, ONNX_FLOAT16):
        return {}
    is_int8 = graph.precision == "int8"
    tensorrt = {"name": "tensorrt", "parameters": [{"key": "precision_mode", "value": "INT8" if is_int8 else "FP16"}]}
    # Level 2 turns ONNX Runtime's optimizer off. It would move the quantizers and lose their types.
    return {
        "optimization": {
            "graph": {"level": 2 if is_int8 else 0},
            "execution_accelerators": {"gpu_execution_accelerator": [tensorrt]},
        }
    }


def _with_scores(path: Path, operator: str) -> bytes:
    model = onnx.load(path)
    model.graph.node.append(onnx.helper.make_node(operator, [LOGITS], [SCORES_NAME]))
    model.graph.output.append(model.graph.output[0])
    model.graph.output[1].name = SCORES_NAME
    return bytes(model.SerializeToString())


def _tensor(name: str, datatype: str, dims: Any) -> dict[str, Any]:
    return {"name": name, "data_type": _Constant(f"TYPE_{datatype}"), "dims": tuple(dims)}


def _step(model: str, taken: str, given: list[str]) -> dict[str, Any]:
    maps = {
        "input_map": [{"key": taken, "value": taken}],
        "output_map": [{"key": each, "value": each} for each in given],
    }
    return {"model_name": model, "model_version": -1, **maps}


def _text(message: Mapping[str, Any]) -> Iterator[str]:
    """Protobuf's text format. A list repeats its field."""
    for field, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                yield from (f"{field} {{", *(f"  {line}" for line in _text(value)), "}")
            else:
                yield f"{field}: {value if isinstance(value, _Constant) else json.dumps(value)}"
