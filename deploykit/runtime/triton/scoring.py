"""Adds the outputs `scores` and `decisions` to a graph, since no Python of ours reads its logits in Triton."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from deploykit.common.core.outputs import LOGITS, Meaning
from deploykit.common.core.tensor_names import DECISIONS_NAME, SCORES_NAME
from deploykit.common.tasks.base import Task
from deploykit.common.tasks.thresholds import USUAL_THRESHOLD, ThresholdTask

_OPERATORS = {"softmax": "Softmax", "sigmoid": "Sigmoid", "none": "Identity"}
_OUT_OF_REACH = float(np.finfo(np.float32).max)


def added_outputs(task: Task) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each output that `with_added_outputs` adds, without the batch axis."""
    shape = task.outputs[0].shape
    if isinstance(task, ThresholdTask):
        return {SCORES_NAME: shape, DECISIONS_NAME: (2,) if task.name == "binary" else shape}
    if task.meaning.threshold is not None:  # a segmenter of two classes
        return {DECISIONS_NAME: (2, *shape[1:])}
    return {SCORES_NAME: shape} if task.scores_classes else {}


def with_added_outputs(path: Path, task: Task) -> bytes:
    """Returns the ONNX model with the scores and, for a task that has a threshold, with a 1 or 0 for each class."""
    shapes = added_outputs(task)
    if not shapes:
        return path.read_bytes()
    model = onnx.load(path)
    graph = model.graph
    if SCORES_NAME in shapes:
        graph.node.append(onnx.helper.make_node(_OPERATORS[task.meaning.score], [LOGITS], [SCORES_NAME]))
    if DECISIONS_NAME in shapes:
        decided = _decided(graph, task.meaning)
        graph.node.append(onnx.helper.make_node("Cast", [decided], [DECISIONS_NAME], to=onnx.TensorProto.FLOAT))
    batch = graph.output[0].type.tensor_type.shape.dim[0].dim_param or None
    for name, shape in shapes.items():
        graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, *shape]))
    return bytes(model.SerializeToString())


def _decided(graph: onnx.GraphProto, meaning: Meaning) -> str:
    """Adds the nodes that apply the threshold, and returns the name of their boolean result.

    Where it can, it compares logits. Scores near 1, where a picked threshold often lies, would all tie in float32.
    """

    def node(operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        name = f"{DECISIONS_NAME}/{len(graph.node)}"
        names = [each if isinstance(each, str) else f"{name}/constant" for each in inputs]
        for each, own_name in zip(inputs, names, strict=True):
            if not isinstance(each, str):
                graph.initializer.append(onnx.numpy_helper.from_array(each, own_name))
        graph.node.append(onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def column(of: str, index: int) -> str:
        return node("Gather", of, np.array([index], np.int64), axis=1)

    threshold = USUAL_THRESHOLD if meaning.threshold is None else meaning.threshold
    if meaning.task in ("binary", "segmentation"):
        positive = column(LOGITS, meaning.width - 1)
        if meaning.width == 2 and meaning.score == "softmax":
            positive = node("Sub", positive, column(LOGITS, 0))
        cutoff = threshold if meaning.score == "none" else _logit(threshold)
        yes = node("GreaterOrEqual", positive, np.array(cutoff, np.float32))
        return node("Concat", node("Not", yes), yes, axis=1)
    compared, cutoff = (LOGITS, _logit(threshold)) if meaning.score == "sigmoid" else (SCORES_NAME, threshold)
    for_each_class = np.full(meaning.width, cutoff, np.float32)
    if meaning.background != "none":
        for_each_class[0 if meaning.background == "first" else -1] = _OUT_OF_REACH
    return node("GreaterOrEqual", compared, for_each_class)


def _logit(probability: float) -> float:
    with np.errstate(divide="ignore"):
        return float(np.clip(np.log(probability) - np.log1p(-probability), -_OUT_OF_REACH, _OUT_OF_REACH))
