"""Three models: DALI turns files into pixels, ONNX Runtime runs the network, and an ensemble joins the two."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deploykit.common.bundle.graphs import MADE_FOR_A_GPU, ONNX_INT8_FOR_CPU, GraphFile
from deploykit.common.bundle.manifest import Manifest
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import INPUT_NAME
from deploykit.common.core.tensor_names import DECISIONS_NAME, ENCODED_NAME, network_name
from deploykit.common.host.machine import CPU
from deploykit.common.host.scratch import scratch_folder
from deploykit.errors import UsageError, explaining, writing
from deploykit.runtime.media.dali import DaliFrontEnd
from deploykit.runtime.media.dali_pipeline import lacking_step
from deploykit.runtime.triton.pbtxt import EnumName, to_pbtxt
from deploykit.runtime.triton.scoring import added_outputs, with_added_outputs

log = logging.getLogger(__name__)

_LABELS = "labels.txt"
_DECISION_LABELS = "decision_labels.txt"

_Files = dict[str, bytes]
"""The files of one model, by their paths inside its folder."""


def write_repository(bundle: Bundle, out: Path, name: str, on_gpu: bool) -> list[str]:
    """Adds to a repository, and replaces no model in it. Returns the models' names."""
    models = _models(bundle, name, on_gpu)
    for model in models:
        if (out / model).exists():
            raise UsageError(f"{out / model} exists and is left alone; remove it, or choose another -o or --name.")
    out.mkdir(parents=True, exist_ok=True)
    # A running Triton must never see half a model.
    with writing(out), scratch_folder(out) as scratch:
        staging = scratch / "models"
        for model, files in models.items():
            Path(staging, model, "1").mkdir(parents=True)
            for file, data in files.items():
                Path(staging, model, file).write_bytes(data)
        for model in models:
            Path(staging, model).rename(out / model)
    return list(models)


def _models(bundle: Bundle, name: str, on_gpu: bool) -> dict[str, _Files]:
    bundle.refuse_if_failed()
    manifest = bundle.manifest
    network = network_name(name)
    if len(manifest.variants) > 1:
        log.warning(
            "Triton gets the full variant alone, so it runs at plain int8's speed; `deploykit serve` runs the cascade."
        )
    models = {network: _network_model(bundle, network, on_gpu)}

    if manifest.meaning.task in ("detection", "segmentation"):
        log.warning("Triton neither suppresses duplicate boxes nor enlarges masks; `deploykit serve` does.")

    step = lacking_step(manifest.preprocessing)
    if manifest.input.frames or step:
        cause = "takes clips" if manifest.input.frames else f"needs the {step}, which DALI lacks"
        log.warning("This model %s, so only %s is written, and clients must send it pixels.", cause, network)
        return models

    preprocess = f"{name}_preprocess"
    models[preprocess] = _preprocessing_model(manifest, preprocess, on_gpu)
    models[name] = _ensemble_model(manifest, name, preprocess, network)
    return models


def _network_model(bundle: Bundle, name: str, on_gpu: bool) -> _Files:
    manifest = bundle.manifest
    graph = _graph(bundle, on_gpu)
    config = {
        "name": name,
        "max_batch_size": manifest.input.max_batch,
        "backend": "onnxruntime",
        "input": [_pixels_tensor(manifest)],
        "output": _output_tensors(manifest),
        **_scheduling(on_gpu),
        **_optimization(graph, name),
        "model_warmup": [_warm_up(manifest)],
    }
    return {
        "config.pbtxt": to_pbtxt(config),
        "1/model.onnx": with_added_outputs(graph.file.checked_path(), manifest.make_task()),
        **_label_files(manifest),
    }


def _preprocessing_model(manifest: Manifest, name: str, on_gpu: bool) -> _Files:
    with explaining("The DALI pipeline cannot be written"):
        DaliFrontEnd.require(CPU)
        from deploykit.runtime.triton.preprocessing import DALI_THREADS, serialized_pipeline  # it imports DALI

        pipeline = serialized_pipeline(manifest.input, manifest.preprocessing, on_gpu)
    config = {
        "name": name,
        "max_batch_size": manifest.input.max_batch,
        "backend": "dali",
        "input": [_tensor(ENCODED_NAME, "UINT8", [-1]) | {"allow_ragged_batch": True}],
        "output": [_pixels_tensor(manifest)],
        "parameters": [{"key": "num_threads", "value": {"string_value": str(DALI_THREADS)}}],
        **_scheduling(on_gpu),
    }
    return {"config.pbtxt": to_pbtxt(config), "1/model.dali": pipeline}


def _ensemble_model(manifest: Manifest, name: str, preprocess: str, network: str) -> _Files:
    steps = [_step(preprocess, ENCODED_NAME, [INPUT_NAME]), _step(network, INPUT_NAME, list(_output_shapes(manifest)))]
    config = {
        "name": name,
        "max_batch_size": manifest.input.max_batch,
        "platform": "ensemble",
        "input": [_tensor(ENCODED_NAME, "UINT8", [-1])],
        "output": _output_tensors(manifest),
        "ensemble_scheduling": {"step": steps},
    }
    return {"config.pbtxt": to_pbtxt(config), **_label_files(manifest)}


def _label_files(manifest: Manifest) -> _Files:
    """Puts each label on one line. A line break inside a label would shift all the later ones."""
    lines = [f"{' '.join(label.splitlines())}\n".encode() for label in manifest.classes.labels]
    if manifest.meaning.locations:
        return {_LABELS: b"".join(lines)}
    files = {_LABELS: b"".join(lines[-manifest.outputs[0].shape[0] :])}  # a single logit is the positive class's
    if DECISIONS_NAME in _output_shapes(manifest):
        files[_DECISION_LABELS] = b"".join(lines)
    return files


def _pixels_tensor(manifest: Manifest) -> dict[str, Any]:
    datatype = "UINT8" if manifest.input.dtype == "uint8" else "FP32"
    return _tensor(INPUT_NAME, datatype, manifest.input.shape)


def _output_tensors(manifest: Manifest) -> list[dict[str, Any]]:
    tensors = [_tensor(name, "FP32", shape) for name, shape in _output_shapes(manifest).items()]
    if manifest.make_task().scores_classes:
        for tensor in tensors:
            tensor["label_filename"] = _DECISION_LABELS if tensor["name"] == DECISIONS_NAME else _LABELS
    return tensors


def _output_shapes(manifest: Manifest) -> dict[str, tuple[int, ...]]:
    return added_outputs(manifest.make_task()) | {output.name: output.shape for output in manifest.outputs}


def _scheduling(on_gpu: bool) -> dict[str, Any]:
    kind = EnumName("KIND_GPU" if on_gpu else "KIND_CPU")
    return {"instance_group": [{"kind": kind, "count": 1}], "dynamic_batching": {"max_queue_delay_microseconds": 2000}}


def _graph(bundle: Bundle, on_gpu: bool) -> GraphFile:
    if on_gpu:
        return bundle.first_graph(MADE_FOR_A_GPU) or bundle.reference
    if bundle.manifest.quantization.float_layers and bundle.manifest.deploykit_version.startswith(("0.1.", "0.2.")):
        log.warning(
            "Triton's ONNX Runtime would quantize the layers that were left in float, so the float graph is written."
        )
        return bundle.reference
    return bundle.first_graph([ONNX_INT8_FOR_CPU]) or bundle.reference


def _optimization(graph: GraphFile, name: str) -> dict[str, Any]:
    """Returns the fields that hand a graph for the GPU to TensorRT. Other graphs need none.

    There is no `precision_mode`, which would let TensorRT overrule the types in the graph.
    """
    if graph.kind not in MADE_FOR_A_GPU:
        return {}
    spec = graph.input
    one, largest = (f"{INPUT_NAME}:{'x'.join(map(str, (rows, *spec.shape)))}" for rows in (1, spec.max_batch))
    settings = {
        # Without a profile, TensorRT builds anew for each batch size that it has not yet seen.
        "trt_profile_min_shapes": one,
        "trt_profile_opt_shapes": largest,
        "trt_profile_max_shapes": largest,
        "trt_engine_cache_enable": "true",
        # ONNX Runtime does not notice changed weights, so each graph has a folder of its own.
        "trt_engine_cache_path": f"/tmp/deploykit-{name}-{graph.file.sha256[:16]}-{spec.max_batch}",
    }
    tensorrt = {"name": "tensorrt", "parameters": [{"key": key, "value": value} for key, value in settings.items()]}
    # Level 2 turns ONNX Runtime's optimizer off, which would move the quantizers and lose their types.
    level = 2 if graph.precision == "int8" else 0
    return {
        "optimization": {
            "graph": {"level": level},
            "execution_accelerators": {"gpu_execution_accelerator": [tensorrt]},
        }
    }


def _warm_up(manifest: Manifest) -> dict[str, Any]:
    """Describes a request that Triton runs before the model is ready, so that no client waits for an engine's build."""
    tensor = _pixels_tensor(manifest)
    zeros = {"data_type": tensor["data_type"], "dims": tensor["dims"], "zero_data": True}
    return {"name": "zeros", "batch_size": manifest.input.max_batch, "inputs": [{"key": INPUT_NAME, "value": zeros}]}


def _tensor(name: str, datatype: str, dims: Sequence[int]) -> dict[str, Any]:
    return {"name": name, "data_type": EnumName(f"TYPE_{datatype}"), "dims": tuple(dims)}


def _step(model: str, taken: str, given: list[str]) -> dict[str, Any]:
    inputs, outputs = ([{"key": name, "value": name} for name in names] for names in ([taken], given))
    return {"model_name": model, "model_version": -1, "input_map": inputs, "output_map": outputs}
