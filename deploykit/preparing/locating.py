"""Recognises a detector or a segmenter by what it returns, and works out how its outputs are read."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from deploykit.config.sections import ModelSettings
from deploykit.core.inputs import InputSpec
from deploykit.core.outputs import Activation, Background, BoxFormat, Meaning, Score
from deploykit.datasets.label_files import read_label_file
from deploykit.errors import ModelError, UsageError, some
from deploykit.models.loading import LoadedModel
from deploykit.objectives.base import Objective
from deploykit.objectives.detection import BoxReading, DetectionObjective
from deploykit.objectives.heads import HeadPath, head_name, heads_of, is_rows
from deploykit.objectives.registry import make_objective

log = logging.getLogger(__name__)

_USUAL_NMS = 0.5
_LARGEST_FRACTION = 2  # a box may reach beyond the input
_LEAST_SHARE_OF_CORNERS = 0.99
_SCORE_NAMES = ("logits", "pred_logits", "scores")
_BOX_NAMES = ("boxes", "pred_boxes")
_MASK_NAMES = ("logits", "out")
_CONTRACT = (
    "return boxes of shape (batch, candidates, 4) and scores of shape (batch, candidates, classes), from before "
    "non-maximum suppression"
)


def locating_objective(
    returned: object, wanted: ModelSettings, model: LoadedModel, spec: InputSpec
) -> Objective | None:
    """Returns None for a model of another task.

    Raises:
        UsageError: The user's settings do not fit the model, or leave open how it is read.
        ModelError: The model seems to be a detector, but its outputs have no fixed shape.
    """
    outputs = {path: tensor.detach() for path, tensor in heads_of(returned)}
    objective = None
    if wanted.task == "detection" or (wanted.task == "auto" and wanted.head is None and _has_boxes(outputs)):
        objective = _detection(outputs, wanted, model, spec)
    elif wanted.task in ("segmentation", "auto"):
        objective = _segmentation(outputs, wanted, model)
    if objective is None:
        _refuse_settings_of_detectors(wanted)
        return None
    if model.clip_axes or model.sampling.crops > 1:
        raise UsageError("Boxes and masks belong to one whole image, so the model cannot take clips or several crops.")
    return objective


def _refuse_settings_of_detectors(wanted: ModelSettings) -> None:
    for name in ("box_format", "background", "nms"):
        if getattr(wanted, name) is not None:
            raise UsageError(f"`{name}` is for detectors, and this model returns no boxes; leave it out.")


def _has_boxes(outputs: dict[HeadPath, Tensor]) -> bool:
    if ("logits",) in outputs and is_rows(outputs["logits",]):  # a classifier that also gives one box
        return False
    is_named_so = any("box" in head_name(path) for path in outputs)
    return is_named_so or _boxes_and_scores(outputs) is not None


def _boxes_and_scores(outputs: dict[HeadPath, Tensor]) -> tuple[HeadPath, HeadPath] | None:
    """Finds the boxes and the scores by their names, or else by their shapes and their order."""
    floats = {path: tensor for path, tensor in outputs.items() if tensor.is_floating_point()}
    of_four = [path for path, tensor in floats.items() if tensor.ndim == 3 and tensor.shape[2] == 4]
    for boxes in sorted(of_four, key=lambda path: (head_name(path) not in _BOX_NAMES, "box" not in head_name(path))):
        beside = [path for path, tensor in floats.items() if tensor.shape[:2] == floats[boxes].shape[:2]]
        scores = [path for path in beside if path != boxes and floats[path].ndim <= 3]
        if scores:
            return boxes, min(scores, key=lambda path: head_name(path) not in _SCORE_NAMES)
    return None


def _detection(
    outputs: dict[HeadPath, Tensor], wanted: ModelSettings, model: LoadedModel, spec: InputSpec
) -> Objective:
    paths = _boxes_and_scores(outputs)
    has_picked_classes = any(not tensor.is_floating_point() and tensor.ndim == 2 for tensor in outputs.values())
    if paths is None or (outputs[paths[1]].ndim == 2 and has_picked_classes):
        shapes = some(f"{head_name(path)} of shape {tuple(tensor.shape)}" for path, tensor in outputs.items())
        raise ModelError(f"The model returns {shapes or 'no tensor'}; a detector must {_CONTRACT}.")
    box_path, score_path = paths
    boxes, scores = outputs[box_path], torch.atleast_3d(outputs[score_path])
    if scores.shape == boxes.shape and "box" not in head_name(box_path):
        raise ModelError("Both outputs of the model could be its boxes; return a dict with `boxes` and `scores`.")
    _, candidates, width = scores.shape

    known, inside = model.detector, None
    if known:
        reading = BoxReading(box_path, known.box_format)
        score, background, nms = known.score, known.background, known.nms
    else:
        is_in_pixels = float(boxes.abs().amax(dim=2).median()) > _LARGEST_FRACTION
        whole = (spec.width, spec.height) if is_in_pixels else (1, 1)
        reading = BoxReading(box_path, wanted.box_format or _box_format(boxes), whole)
        inside = _activation_inside(scores, axis=2)
        background = wanted.background or _background(width, inside, wanted)
        score, nms = _score(inside, background, wanted), _USUAL_NMS
        log.info(
            "The task is detection, with %d boxes as %s in %s. The scores are %s, with `background: %s`.",
            *(candidates, reading.format, "pixels" if is_in_pixels else "fractions"),
            *("probabilities already" if inside else f"logits for a {score}", background),
        )
    if wanted.nms is not None:
        nms = None if wanted.nms == 1 else wanted.nms
    meaning = Meaning("detection", width, score, inside, wanted.threshold, (candidates,), background, nms)
    return DetectionObjective(meaning, score_path, reading, known.loss if known else None)


def _box_format(boxes: Tensor) -> BoxFormat:
    """Only corners can be told from the values: the second lies below and to the right of the first."""
    are_corners = (boxes[..., 2:] >= boxes[..., :2]).all(dim=2)
    if are_corners.float().mean() < _LEAST_SHARE_OF_CORNERS:
        raise UsageError(
            "The model's boxes are not two corners; give --set box_format=cxcywh for a centre and a size, or "
            "--set box_format=xywh for the top left corner and a size."
        )
    return "xyxy"


def _activation_inside(values: Tensor, axis: int) -> Activation | None:
    if values.min() < 0 or values.max() > 1:
        return None
    sums_to_one = values.shape[axis] > 1 and torch.allclose(values.sum(dim=axis), torch.tensor(1.0), atol=1e-4)
    return "softmax" if sums_to_one else "sigmoid"


def _background(width: int, inside: Activation | None, wanted: ModelSettings) -> Background:
    """Scores that are each a sigmoid need no class for "no object". With any others, a guess would shift the labels."""
    is_sigmoid = width == 1 or "sigmoid" in (inside, wanted.score)
    if is_sigmoid or (inside is None and wanted.score is None and _has_a_label_for_each(width, wanted)):
        return "none"
    raise UsageError(
        f"The model gives {width} scores for each box, and does not say whether one stands for no object; give "
        "--set background=first or --set background=last, or --set background=none if a sigmoid scores each class."
    )


def _has_a_label_for_each(width: int, wanted: ModelSettings) -> bool:
    if not isinstance(wanted.labels, Path):
        return wanted.class_count == width
    try:
        read_label_file(wanted.labels, width)
    except UsageError:  # a file that is wrong in another way is reported once the background is known
        return False
    return True


def _score(inside: Activation | None, background: Background, wanted: ModelSettings) -> Score:
    if inside:
        return "none"
    if wanted.score == "none":
        raise UsageError("A detector needs scores from 0 to 1, and the model gives logits; leave out `score`.")
    return wanted.score or ("sigmoid" if background == "none" else "softmax")


def _segmentation(outputs: dict[HeadPath, Tensor], wanted: ModelSettings, model: LoadedModel) -> Objective | None:
    is_asked_for = wanted.task == "segmentation"
    if wanted.head is not None:
        outputs = {path: tensor for path, tensor in outputs.items() if head_name(path) == wanted.head}
    axes = (3, 4) if is_asked_for else (4,)
    maps = {path: each for path, each in outputs.items() if each.is_floating_point() and each.ndim in axes}
    maps = {path: tensor for path, tensor in maps.items() if not is_rows(tensor)}
    if not is_asked_for and (model.is_headless or not maps or any(map(is_rows, outputs.values()))):
        return None
    if not maps:
        raise UsageError("--task segmentation needs an output of shape (batch, classes, height, width); there is none.")
    _refuse_settings_of_detectors(wanted)

    path = min(maps, key=lambda path: head_name(path) not in _MASK_NAMES)
    logits = maps[path] if maps[path].ndim == 4 else maps[path].unsqueeze(1)
    _, width, *places = logits.shape
    if not is_asked_for:
        log.info("The task is segmentation, since the model gives %d values for each of %dx%d places.", width, *places)
    if len(maps) > 1:
        others = some(head_name(other) for other in maps if other != path)
        log.warning("Only the output %s is exported; --head chooses another of %s.", head_name(path), others)
    inside = _activation_inside(logits, axis=1)
    if inside == "sigmoid" and width > 1:
        log.warning("A sigmoid scores each class by itself, but a mask holds only the best class of each pixel.")
    score: Score = "none" if inside else "softmax"
    return make_objective(Meaning("segmentation", width, score, inside, wanted.threshold, tuple(places)), path)
