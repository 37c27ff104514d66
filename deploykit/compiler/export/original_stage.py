"""The stage check of our adapters: the model as it was given, against the results that its bundle will show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from deploykit.common.bundle.measurements import Check
from deploykit.common.bundle.probes import Probes
from deploykit.common.core.geometry import Framing, areas, ious
from deploykit.common.core.inputs import Pixels
from deploykit.common.core.outputs import BOXES, Outputs, relative_error
from deploykit.common.tasks.base import Shown, Task
from deploykit.common.tasks.boxes import Found
from deploykit.common.tasks.registry import make_task
from deploykit.compiler.export.probing import eager_outputs
from deploykit.compiler.graphs.network import at_inner_size
from deploykit.compiler.meaning.prepared import PreparedModel
from deploykit.compiler.objectives.detection import DetectionObjective
from deploykit.compiler.sources.graph_files.module import OnnxModule
from deploykit.compiler.sources.originals import Query
from deploykit.errors import first_line
from deploykit.runtime.engines.parity import FLOAT32_LIMIT, HALF_LIMIT, Stage

_STAGE = Stage("adapter", "model as given -> eager model")
_LIMIT = FLOAT32_LIMIT["cpu"]
_MASK_LIMIT = 0.01  # of the pixels, since two classes may be tied
_PROBES_OF_A_SET = 2
_BEST_CANDIDATES = 100  # fewer than any library keeps before suppression
_TIE = 1e-4  # scores within this fraction of each other may be ranked either way
_IOU_SLACK = 0.02  # the boxes of a result are rounded
_MISREAD = "deploykit computes other values than the file does; export the PyTorch model that it came from"
_CAUSE = (
    "its own `forward` and post-processing give other results than export reads from it; if it is a subclass or has "
    "hooks, give a module of your own that returns its logits, or its boxes and scores from before suppression"
)


@torch.no_grad()
def check_original(model: PreparedModel, sets: Sequence[Probes]) -> Iterator[Check]:
    """Yields a row for each graph file, and one for an adapter or a library's post-processing."""
    for graph in model.network.model.modules():
        if isinstance(graph, OnnxModule) and graph.is_as_read:
            yield _check_graph_file(model, graph, sets)
    if model.original is None:
        return
    if model.original.answer is None:
        yield _STAGE.judged("skipped", "there is no image processor to post-process with; name the model as hf:FOLDER")
        return
    errors, limit = [], _LIMIT
    for pixels in (row for probes in sets for row in probes.pixels[:_PROBES_OF_A_SET]):
        query, outputs = _query_and_outputs(model, pixels[None].copy())
        try:
            theirs = model.original.answer(query)
        except Exception as error:
            yield _STAGE.judged("fail", f"its own `forward` or post-processing fails ({first_line(error)})")
            return
        if isinstance(theirs, Tensor):
            errors.append(_error_of_values(model, outputs, theirs))
            limit = _LIMIT if theirs.is_floating_point() else _MASK_LIMIT
        else:
            errors.append(_error_of_boxes(model, outputs, query, theirs[0]))
    worst = max(errors)
    if worst <= limit:
        yield _STAGE.judged("pass", error=worst, limit=limit)
    else:
        yield _STAGE.judged("fail", _CAUSE, error=min(worst, 1), limit=limit)


def _check_graph_file(model: PreparedModel, graph: OnnxModule, sets: Sequence[Probes]) -> Check:
    """Runs the model twice: as it is, and with the file itself in place of the module that was read from it."""
    pixels = np.concatenate([probes.pixels[:_PROBES_OF_A_SET] for probes in sets])
    ours = eager_outputs(model, pixels, batch_size=len(pixels))
    with graph.register_forward_hook(lambda _, inputs, __: graph.by_the_file(*inputs), prepend=True):
        error = relative_error(ours, eager_outputs(model, pixels))
    limit = HALF_LIMIT["float16"] if graph.is_half else _LIMIT
    return Stage("adapter", f"{graph.name} -> eager model").compared(error, limit, None, _MISREAD)


def _query_and_outputs(model: PreparedModel, pixels: Pixels) -> tuple[Query, Outputs]:
    """Returns what the original is asked about one image, and what the adapter gives for it."""
    steps, content = model.preprocessing, torch.ones(pixels.shape[:3], dtype=torch.long)
    if steps.border and steps.pad_at == "corner":  # the model is told where the padding is
        start = 2 * model.spec.height // 3
        pixels[:, start:], content[:, start:] = steps.border, 0
    outputs = eager_outputs(model, pixels)
    query = Query(at_inner_size(torch.from_numpy(steps.normalise(pixels)), steps.inner_size), content)
    if isinstance(model.objective, DetectionObjective):  # a test image holds no objects, so the best boxes are weak
        first = 1 if model.detector and model.detector.background == "first" else 0
        scores = np.sort(_scores(model.objective, outputs)[:, first : model.task.meaning.class_count], axis=None)
        query = replace(query, min_score=float(scores[-_BEST_CANDIDATES]) if len(scores) > _BEST_CANDIDATES else 0)
    return query, outputs


def _scores(objective: DetectionObjective, outputs: Outputs) -> NDArray[np.float32]:
    return objective.scores({name: torch.from_numpy(values) for name, values in outputs.items()})[0].numpy()


def _shown(task: Task, model: PreparedModel, outputs: Outputs) -> Shown:
    answer = task.merge(task.answers(outputs), [Framing.of_input(model.spec)])
    return task.show([answer], topk=1)[0]


def _error_of_values(model: PreparedModel, outputs: Outputs, theirs: Tensor) -> float:
    """Returns the share of a mask's pixels that differ, or the relative error of logits or of a vector."""
    if not theirs.is_floating_point():
        task = make_task(model.classes, replace(model.task.meaning, threshold=None))
        return float(np.mean(_shown(task, model, outputs).mask != theirs[0].numpy()))
    ((name, ours),) = outputs.items()
    if theirs.ndim == ours.ndim == 4:
        ours = functional.interpolate(torch.from_numpy(ours), theirs.shape[2:], mode="bilinear").numpy()
    return relative_error({name: ours}, {name: theirs.numpy()})


def _error_of_boxes(model: PreparedModel, outputs: Outputs, query: Query, detections: Mapping[str, Tensor]) -> float:
    """Returns how far a box of the library's is from the nearest candidate, or 1 if only one side shows a box.

    The distance is that of the scores, or of a corner as a fraction of the input.
    """
    assert isinstance(model.objective, DetectionObjective)
    assert model.detector is not None
    height, width = query.batch.shape[2:]
    corners = (detections["boxes"].double().numpy() / (width, height, width, height)).clip(0, 1)
    theirs = Found(corners, detections["labels"].numpy(), detections["scores"].double().numpy())
    # A library keeps only so many boxes, so nothing is known of those below its last.
    least = max(query.min_score, theirs.scores.min() if len(theirs.scores) else 0) * (1 + _TIE)
    # The user may set another suppression or background, which the library knows nothing of.
    own = {"nms": model.detector.nms, "background": model.detector.background, "threshold": query.min_score}
    task = make_task(model.classes, replace(model.task.meaning, agnostic_nms=False, **own))  # type: ignore[arg-type]
    ours = _found(_shown(task, model, outputs), model)
    theirs = theirs.picked(areas(corners) > 0)
    for one, other in ((theirs, ours), (ours, theirs)):
        if not _are_shown(one.picked(one.scores > least), other, task.meaning.nms):
            return 1

    scores, boxes = _scores(model.objective, outputs), outputs[BOXES][0].clip(0, 1)
    distances = [
        np.maximum(np.abs(scores[:, index] - score), np.abs(boxes - box).max(axis=1)).min()
        for box, index, score in zip(theirs.corners, theirs.classes, theirs.scores, strict=True)
    ]
    return float(max(distances, default=0))


def _found(shown: Shown, model: PreparedModel) -> Found:
    boxes = np.reshape([each.box for each in shown.predictions], (-1, 4)) / ((model.spec.width, model.spec.height) * 2)
    classes = np.array([each.index for each in shown.predictions], np.int64)
    return Found(boxes, classes, np.array([each.score for each in shown.predictions]))


def _are_shown(boxes: Found, other: Found, nms: float | None) -> bool:
    """Tells whether the other side has each box, or one that suppresses it, as it may where two scores are tied."""
    is_same = np.abs(boxes.corners[:, None] - other.corners).max(axis=2, initial=0) <= _LIMIT
    if nms is not None:
        is_same |= ious(boxes.corners, other.corners) > nms - _IOU_SLACK
    is_as_good = (boxes.classes[:, None] == other.classes) & (other.scores >= boxes.scores[:, None] - _LIMIT)
    return bool((is_same & is_as_good).any(axis=1).all())
