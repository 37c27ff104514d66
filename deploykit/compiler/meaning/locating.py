"""Recognises a detector or a segmenter by what it returns, and works out how its outputs are read."""

import logging
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from deploykit.common.config.sections import ModelSettings
from deploykit.common.core.candidates import MOST_QUERIES
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import Activation, Background, BoxFormat, Meaning, Score
from deploykit.common.datasets.label_files import read_numbered_names
from deploykit.compiler.meaning import yolo
from deploykit.compiler.meaning.classes import given_classes
from deploykit.compiler.meaning.task import apparent_activation, with_shapes
from deploykit.compiler.objectives.base import Objective
from deploykit.compiler.objectives.detection import DetectionObjective
from deploykit.compiler.objectives.heads import HeadPath, head_name, heads_of, is_rows
from deploykit.compiler.objectives.registry import make_objective
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.compiler.sources.source import KnownDetector
from deploykit.errors import ModelError, UsageError, join_first
from deploykit.spelling import flag, override

log = logging.getLogger(__name__)

_USUAL_NMS = 0.5
_SURE = 0.8
_LEAST_SHARE_OF_CORNERS = 0.99
_SCORE_NAMES = ("logits", "pred_logits", "scores")
_LIKE_SCORES = re.compile(r"score|logit|prob|conf|cls|class")
_CHANGES_A_BOX = re.compile(r"obj|cent(er|re)ness|iou|quality|angle|theta|rot")
_BOX_NAMES = ("boxes", "pred_boxes")
_MASK_NAMES = ("logits", "out")


def locating_objective(
    returned: object, wanted: ModelSettings, model: LoadedModel, spec: InputSpec
) -> Objective | None:
    """Makes the objective of a detector or a segmenter. Returns None for a model of another task.

    Raises:
        UsageError: The user's settings do not fit the model, or leave open how it is read.
        ModelError: The model seems to be a detector, but its outputs have no fixed shape.
    """
    outputs = {path: tensor.detach() for path, tensor in heads_of(returned)}
    objective = None
    if wanted.task in ("detection", "auto"):
        is_asked_for = wanted.task == "detection" or wanted.box_layout is not None
        objective = _yolo(outputs, wanted, model, spec)
        if objective is None and (is_asked_for or (wanted.head is None and _has_boxes(outputs))):
            objective = _detection(outputs, wanted, model, spec)
    if objective is None and wanted.task in ("segmentation", "auto"):
        objective = _segmentation(outputs, wanted, model)
    for name in ("box_format", "box_layout", "background", "nms", "agnostic_nms"):
        if getattr(wanted, name) is not None and not isinstance(objective, DetectionObjective):
            raise UsageError(f"`{name}` is for detectors, and this model returns no boxes; leave it out.")
    if objective and (model.clip_axes or model.sampling.crops > 1):
        raise UsageError("Boxes and masks belong to one whole image, so the model cannot take clips or several crops.")
    return objective


def _has_boxes(outputs: dict[HeadPath, Tensor]) -> bool:
    if _boxes_and_scores(outputs) is not None:
        return True
    is_classifier = ("logits",) in outputs and is_rows(outputs["logits",])  # which may also give one box
    return not is_classifier and any("box" in head_name(path) for path in outputs)


def _boxes_and_scores(outputs: dict[HeadPath, Tensor]) -> tuple[HeadPath, list[HeadPath]] | None:
    """Finds the boxes, by their name or else by their shape, and every output that could be their scores."""
    shapes = {path: tensor.shape for path, tensor in outputs.items() if tensor.is_floating_point() and tensor.ndim <= 3}
    of_four = [path for path, shape in shapes.items() if shape[2:] == (4,)]
    for boxes in sorted(of_four, key=lambda path: (head_name(path) not in _BOX_NAMES, "box" not in head_name(path))):
        scores = [path for path, shape in shapes.items() if path != boxes and shape[:2] == shapes[boxes][:2]]
        if scores:
            return boxes, scores
    return None


def _choose_scores(choices: dict[HeadPath, Tensor], wanted: ModelSettings) -> HeadPath:
    """Goes by `--head`, then by the names, and then by the number of classes."""
    names = {path: head_name(path) for path in choices}
    if wanted.head is not None:
        likely = [path for path, name in names.items() if name == wanted.head]
    elif usual := [path for path, name in names.items() if name in _SCORE_NAMES]:
        return usual[0]
    else:
        likely = [path for path, name in names.items() if _LIKE_SCORES.search(name)] or list(choices)
    if len(likely) > 1:
        likely = [path for path in likely if _has_a_label_for_each(torch.atleast_3d(choices[path]).shape[2], wanted)]
    if len(likely) != 1:
        raise UsageError(
            f"Any of the outputs {join_first(names.values())} could be the scores of the boxes; "
            f"name one with {flag('task', 'detection')} {flag('head', like='NAME')}."
        )
    return likely[0]


def _refuse_what_changes_the_boxes(others: dict[HeadPath, Tensor], scores: Tensor) -> None:
    """Refuses another output for each candidate that is likely part of its score or of its place."""
    for path, tensor in others.items():
        if tensor.shape[:2] != scores.shape[:2] or tensor.ndim > 3:
            continue
        name, width = head_name(path), torch.atleast_3d(tensor).shape[2]
        if _LIKE_SCORES.search(name) and not _CHANGES_A_BOX.search(name) and _is_made_of(tensor, scores):
            continue
        is_one_value = width == 1 and (tensor.is_floating_point() or tensor.dtype == torch.bool)
        is_other_scores = _LIKE_SCORES.search(name) and scores.shape[2] == 1
        if is_one_value or is_other_scores or _CHANGES_A_BOX.search(name):
            raise ModelError(
                f"The model also returns {name} for each box, and leaving out an objectness, an angle or a second "
                "score would change the answer; return only `boxes` and `scores`, with any objectness multiplied "
                "into each class's probability. Rotated boxes are not supported."
            )


def _is_made_of(tensor: Tensor, scores: Tensor) -> bool:
    """Tells whether it ranks the candidates as the scores do, as their probabilities or the best of them would."""
    ours, theirs = (torch.atleast_3d(each).amax(dim=2).flatten() for each in (tensor.float(), scores))
    return bool((ours[theirs.sort().indices].diff() >= -1e-6).all())


def _name_left_out(others: dict[HeadPath, Tensor], are_inner_states: bool) -> None:
    """Names the unused outputs. A library's are its inner states, which its own post-processing leaves out too."""
    if others:
        level = logging.INFO if are_inner_states else logging.WARNING
        log.log(level, "These outputs of the model are left out: %s.", with_shapes(others))


def _detection(
    outputs: dict[HeadPath, Tensor], wanted: ModelSettings, model: LoadedModel, spec: InputSpec
) -> Objective:
    paths = _boxes_and_scores(outputs)
    has_picked_classes = any(not tensor.is_floating_point() and tensor.ndim == 2 for tensor in outputs.values())
    if paths is None or (has_picked_classes and all(outputs[path].ndim == 2 for path in paths[1])):
        yolo.refuse_unknown_head(outputs, wanted.model)
    box_path, choices = paths
    score_path = _choose_scores({path: outputs[path] for path in choices}, wanted)
    boxes, scores = outputs[box_path], torch.atleast_3d(outputs[score_path])
    if scores.shape == boxes.shape and "box" not in head_name(box_path):
        raise ModelError("Both outputs of the model could be its boxes; return a dict with `boxes` and `scores`.")
    _, candidates, width = scores.shape

    others = {path: tensor for path, tensor in outputs.items() if path not in (box_path, score_path)}
    known, activation = model.detector, None
    if known:
        _refuse_other_reading(known, wanted, model.origin.name)
        box_format, whole = known.box_format, (1, 1)
        score, background, nms = known.score, wanted.background or known.background, known.nms
    else:
        _refuse_what_changes_the_boxes(others, scores)
        whole = _whole(boxes, spec)
        box_format = wanted.box_format or _box_format(boxes)
        activation = apparent_activation(scores, axis=2)
        background = wanted.background or _background(width, activation, wanted)
        if activation == "softmax":
            _refuse_wrong_background(scores, background)
        score, nms = _score(activation, background, wanted), _USUAL_NMS
        log.info(
            "The task is detection, with %d boxes as %s in %s. The scores are %s, with `background: %s`.",
            *(candidates, box_format, "fractions" if whole == (1, 1) else "pixels"),
            *("probabilities already" if activation else f"logits for a {score}", background),
        )
    _name_left_out(others, are_inner_states=model.original is not None)
    meaning = Meaning(
        task="detection", width=width, score=score, final_activation=activation, threshold=model.threshold
    )
    meaning = _with_nms(replace(meaning, locations=(candidates,), background=background), wanted, nms)
    return DetectionObjective(meaning, score_path, box_path, box_format, whole, known.loss if known else None)


def _yolo(
    outputs: dict[HeadPath, Tensor], wanted: ModelSettings, model: LoadedModel, spec: InputSpec
) -> Objective | None:
    """Makes the objective of a detector whose first output, or the named one, holds both boxes and scores."""
    path = next((path for path in outputs if wanted.head in (None, head_name(path))), None)
    is_said = wanted.box_layout or model.box_format
    if path is None or outputs[path].ndim != 3:
        return None
    if not is_said and (_boxes_and_scores(outputs) or outputs[path].shape[2] == 4):  # it has boxes of their own
        return None
    tensor, size = outputs[path], (spec.height, spec.width)
    others = {other: each for other, each in outputs.items() if other != path}
    may_be_yolo = is_said or wanted.task == "detection" or yolo.has_a_row_for_each_anchor(tensor, size)
    if may_be_yolo:
        yolo.refuse_more_than_boxes(tensor, others.values())
    head = yolo.read_head(tensor, size, wanted.box_layout, partial(_class_count, wanted, model))
    if head is None:
        if may_be_yolo:
            yolo.refuse_unknown_head(outputs, wanted.model)
        return None
    for name in ("score", "background"):
        if getattr(wanted, name) not in (None, "none"):
            raise UsageError(f"A {head.layout} head gives the probability of each class; leave out `{name}`.")
    scores, boxes = head.scores_and_boxes(tensor)
    box_format = wanted.box_format or model.box_format
    if box_format is None:
        box_format = _box_format(boxes) if head.layout == "rows" or yolo.move_as_corners(boxes) else "cxcywh"
    log.info("The task is detection, with %d boxes in the layout %s.", boxes.shape[1], head.layout)
    _name_left_out(others, are_inner_states=True)
    meaning = Meaning(
        task="detection",
        width=scores.shape[2],
        score="none",
        final_activation="sigmoid",
        threshold=model.threshold,
        locations=(boxes.shape[1],),
        best_class_only=True,
    )
    meaning = _with_nms(meaning, wanted, yolo.usual_nms(head, tensor))
    return DetectionObjective(meaning, path, path, box_format, _whole(boxes, spec), loss=None, yolo=head)


def _class_count(wanted: ModelSettings, model: LoadedModel, fitting: int | None) -> int | None:
    """Returns how many classes the user or the model names. A file of labels is read with the `fitting` number."""
    if fitting and _has_a_label_for_each(fitting, wanted):
        return fitting
    if fitting is None and isinstance(wanted.labels, Path):
        return len(read_numbered_names(wanted.labels))
    return wanted.class_count or (len(model.classes.labels) if model.classes else None)


def _whole(boxes: Tensor, spec: InputSpec) -> tuple[int, int]:
    """Returns the width and the height of the input in the boxes' unit, which is a pixel or the whole input."""
    is_in_pixels = boxes.abs().amax(dim=2).median() > yolo.LARGEST_FRACTION
    return (spec.width, spec.height) if is_in_pixels else (1, 1)


def _with_nms(meaning: Meaning, wanted: ModelSettings, usual: float | None) -> Meaning:
    if wanted.agnostic_nms and usual is None:  # a detector that needs no suppression within a class
        usual = _USUAL_NMS
    iou = usual if wanted.nms is None else wanted.nms
    return replace(meaning, nms=None if iou == 1 else iou, agnostic_nms=bool(wanted.agnostic_nms))


def _refuse_other_reading(known: KnownDetector, wanted: ModelSettings, name: str) -> None:
    backgrounds = (known.background, "first" if known.may_skip_class_0 else None)
    for setting, own in (("box_format", (known.box_format,)), ("score", (known.score,)), ("background", backgrounds)):
        if getattr(wanted, setting) not in (None, *own):
            raise UsageError(f"Its library says that {name} has `{setting}: {own[0]}`; leave out `{setting}`.")


def _box_format(boxes: Tensor) -> BoxFormat:
    """Recognises corners, the only form that values can show: the second lies below and to the right of the first."""
    are_corners = (boxes[..., 2:] >= boxes[..., :2]).all(dim=2)
    if are_corners.float().mean() < _LEAST_SHARE_OF_CORNERS:
        raise UsageError(
            f"The model's boxes are not two corners; give {override('box_format=cxcywh')} for a centre and a size, "
            f"or {override('box_format=xywh')} for the top left corner and a size."
        )
    return "xyxy"


def _background(width: int, activation: Activation | None, wanted: ModelSettings) -> Background:
    """Returns `none` if each score is a sigmoid or has a label. Otherwise a guess would shift the labels."""
    is_sigmoid = width == 1 or "sigmoid" in (activation, wanted.score)
    if is_sigmoid or (activation is None and wanted.score is None and _has_a_label_for_each(width, wanted)):
        return "none"
    raise UsageError(
        f"The model gives {width} scores for each box, and does not say whether one stands for no object; give "
        f"{override('background=first')} or {override('background=last')}, or {override('background=none')} if a "
        "sigmoid scores each class."
    )


def _refuse_wrong_background(probabilities: Tensor, background: Background) -> None:
    """Raises UsageError if a class would be found in nearly all of the many candidates of the test images."""
    for end, at in (("first", 0), ("last", -1)):
        if end != background and probabilities.shape[1] > MOST_QUERIES and probabilities[..., at].median() > _SURE:
            remedy = f"give {override(f'background={end}')}"
            raise UsageError(f"The model's {end} score wins in most boxes, so it stands for no object; {remedy}.")


def _has_a_label_for_each(width: int, wanted: ModelSettings) -> bool:
    try:
        return bool(given_classes(wanted, (width,))) or wanted.num_classes == width
    except UsageError:  # a file that is wrong in another way is reported once the background is known
        return False


def _score(activation: Activation | None, background: Background, wanted: ModelSettings) -> Score:
    if activation:
        return "none"
    if wanted.score == "none":
        raise UsageError("A detector needs scores from 0 to 1, and the model gives logits; leave out `score`.")
    return wanted.score or ("sigmoid" if background == "none" else "softmax")


def _segmentation(outputs: dict[HeadPath, Tensor], wanted: ModelSettings, model: LoadedModel) -> Objective | None:
    is_asked_for = wanted.task == "segmentation"
    allowed = {path: tensor for path, tensor in outputs.items() if wanted.head in (None, head_name(path))}
    axes = (3, 4) if is_asked_for else (4,)
    maps = {path: each for path, each in allowed.items() if each.is_floating_point() and each.ndim in axes}
    maps = {path: tensor for path, tensor in maps.items() if not is_rows(tensor)}
    if not is_asked_for and (model.is_headless or not maps or any(map(is_rows, allowed.values()))):
        return None
    if not maps:
        raise UsageError("Segmentation needs an output of shape (batch, classes, height, width); there is none.")

    path = min(maps, key=lambda path: head_name(path) not in _MASK_NAMES)
    logits = maps[path] if maps[path].ndim == 4 else maps[path].unsqueeze(1)
    _, width, *size = logits.shape
    if not is_asked_for:
        log.info("The task is segmentation, since the model gives %d values for each of %dx%d places.", width, *size)
    others = {other: tensor for other, tensor in outputs.items() if other != path}
    _name_left_out(others, are_inner_states=model.original is not None)
    activation = apparent_activation(logits, axis=1)
    if activation == "sigmoid" and width > 1:
        log.warning("A sigmoid scores each class by itself, but a mask holds only the best class of each pixel.")
    score: Score = "none" if activation or wanted.score == "none" else "softmax"
    if width == 1 and wanted.score is None and not activation and (logits - 0.5).abs().max() < 1:
        remedy = f"if they are scores, give {override('score=none')}"
        log.warning("The outputs lie near 0 to 1 and are taken as logits; %s.", remedy)
    meaning = Meaning(
        task="segmentation", width=width, score=score, final_activation=activation, threshold=wanted.threshold
    )
    return make_objective(replace(meaning, locations=tuple(size)), path)
