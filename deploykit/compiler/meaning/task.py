"""Works out which of a model's outputs is meant, and what it stands for."""

import logging
import math
import re
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from deploykit.common.config.sections import ModelSettings
from deploykit.common.core.outputs import Activation, Meaning, Score
from deploykit.common.tasks.registry import TASKS
from deploykit.common.tasks.scores import ScoringTask
from deploykit.compiler.objectives.heads import HeadPath, Pooling, head_at, head_name, heads_of, is_rows, tensor_at
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.errors import UsageError, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_EMBEDDING_NAMES = ("embedding", "embeddings", "image_embeds", "pooler_output", "features", "last_hidden_state")
_MOST_COORDINATES = 4  # of a point or a box; an output with two longer axes is a map
_CLASS_TOKEN = re.compile(r"cls|class_(token|embed)")

LastStep = Literal["softmax", "sigmoid", "log_softmax", "layer", "other"]

# These only move, average or scale values.
_PASSING = re.compile(
    r"(Unsafe)?View|Reshape|Squeeze|Unsqueeze|Select|Slice|Index|Permute|Transpose|TBack|Clone|Alias|ToCopy|Cat|Stack"
    r"|Mean|Sum|Add(Back)|Mul|Div|AdaptiveAvgPool|AvgPool|AsStrided|Unbind|Split|Upsample"
)
_LAYER = re.compile(r"Addmm|MmBack|MvBack|Linear|Convolution")


def scores_classes(task: str) -> bool:
    """Tells whether a task turns a row of logits into a score for each class. Any other takes its output as it is."""
    return issubclass(TASKS[task], ScoringTask)


def read_meaning(returned: object, wanted: ModelSettings, model: LoadedModel) -> tuple[HeadPath, Meaning]:
    """Chooses the output and the task, and says what it chose. What the user said is never overruled.

    `returned` must come from inputs that require gradients.
    """
    path = _choose_head(returned, wanted, model)
    task, tensor = wanted.task, tensor_at(returned, path)
    if task == "regression":
        return path, _regression(tensor, wanted, model)
    if path[-1:] == ("last_hidden_state",) and not is_rows(tensor):
        path = (*path, _pooling(tensor, model.module))
    elif task != "auto" and not scores_classes(task) and tensor.ndim > 2 and not is_rows(tensor):
        _, width, *size = tensor.shape  # the task's objective says whether it takes more than rows
        return path, Meaning(task=task, width=width, score="none", threshold=wanted.threshold, locations=tuple(size))
    output = head_at(returned, path)
    width, last_step = output.shape[1], last_step_of(output)
    if task == "auto":
        task, reason = _guess_task(output, last_step, wanted, model)
        log.info("The task is %s, since %s; %s chooses another.", task, reason, flag("task"))
    meaning = Meaning(task=task, width=width, score="none", threshold=wanted.threshold)
    if task == "embedding" and model.classes and model.classes.named and len(model.classes.labels) == width:
        log.warning("These vectors are the logits of %d classes; for features, remove the model's head.", width)
    if not scores_classes(task):
        return path, meaning

    _check_fit(task, width, last_step)
    if last_step in ("softmax", "sigmoid"):
        if wanted.score in (None, "none"):
            log.info("The model ends in a %s, so its outputs are the scores as they are.", last_step)
            return path, replace(meaning, final_activation=last_step)
        log.warning("The model ends in a %s, and `score: %s` adds another; leave that out.", last_step, wanted.score)
    return path, replace(meaning, score=_score(task, width, wanted, model))


def _regression(output: Tensor, wanted: ModelSettings, model: LoadedModel) -> Meaning:
    """Keeps the shape of a map, and takes any other output, such as landmarks of (68, 2), as one row."""
    if wanted.score not in (None, "none"):
        raise UsageError(f"{flag('task', 'regression')} gives the values as they are; leave out `score`.")
    shape = tuple(output.shape[1:])
    if sum(side > _MOST_COORDINATES for side in shape) < 2:
        shape = (math.prod(shape),)
    elif model.clip_axes or model.sampling.crops > 1:
        raise UsageError("A map belongs to one whole image, so the model cannot take clips or several crops.")
    return Meaning(task="regression", width=shape[0], score="none", threshold=wanted.threshold, locations=shape[1:])


def _choose_head(returned: object, wanted: ModelSettings, model: LoadedModel) -> HeadPath:
    heads = dict(heads_of(returned))
    wants_vectors = wanted.task == "embedding" or (wanted.task == "auto" and model.is_headless)
    known_names = _EMBEDDING_NAMES if wants_vectors else ("logits",)
    named = [path for name in known_names for path in heads if head_name(path) == name]
    if wanted.head is not None:
        named = [_named_head(heads, wanted.head)]
    if len(heads) < 2:
        return next(iter(heads), ())

    usable = [path for path in heads if is_rows(heads[path])] or list(heads)
    chosen = (named or [path for path in usable if _suits(heads[path], wants_vectors, wanted.class_count)] or usable)[0]
    taken, others = with_shapes({chosen: heads.pop(chosen)}), with_shapes(heads)
    message = "The model has %d outputs, and only %s is exported; %s chooses another of %s."
    log.log(logging.INFO if named else logging.WARNING, message, len(heads) + 1, taken, flag("head"), others)
    return chosen


def with_shapes(outputs: dict[HeadPath, Tensor]) -> str:
    """Lists outputs for a message, each with its shape."""
    each = [f"{head_name(path)} of shape {('N', *tensor.shape[1:])}" for path, tensor in outputs.items()]
    return join_first(each, 8).replace("'", "")


def _pooling(states: Tensor, module: nn.Module) -> Pooling:
    """Chooses how tokens become a vector. Without a class token, the first token is only the top left patch."""
    if states.ndim == 3 and any(_CLASS_TOKEN.search(name) for name, _ in module.named_parameters()):
        log.info("The vector is the class token of last_hidden_state.")
        return Pooling.FIRST_TOKEN
    log.info("The model gives no class token, so the vector is the mean of last_hidden_state over the image.")
    return Pooling.MEAN


def _named_head(heads: dict[HeadPath, Tensor], name: str) -> HeadPath:
    for path in heads:
        if head_name(path) == name:
            return path
    if name.removeprefix("-").isdecimal() and -len(heads) <= int(name) < len(heads):
        return list(heads)[int(name)]
    if len(heads) == 1:
        raise UsageError(f"The model has no output {name!r}, and only one output at all; leave out {flag('head')}.")
    known = with_shapes(heads)
    raise UsageError(f"The model has no output {name!r}; give {flag('head')} a name or an index. It has {known}.")


def _suits(tensor: Tensor, wants_vectors: bool, class_count: int | None) -> bool:
    """Tells whether an output is of the wanted kind: logits from a layer, or features from a pooling or a norm."""
    if wants_vectors:
        return last_step_of(tensor) == "other"
    if class_count is not None and tensor.ndim > 1:
        return tensor.shape[1] == class_count or (tensor.shape[1], class_count) == (1, 2)
    return last_step_of(tensor) != "other"


def _guess_task(output: Tensor, last_step: LastStep, wanted: ModelSettings, model: LoadedModel) -> tuple[str, str]:
    """Returns the task, and the reason as a clause."""
    width = output.shape[1]
    score = wanted.score or model.score
    if width == 1:
        if last_step != "sigmoid" and (score == "none" or (wanted.score == "sigmoid" and wanted.class_count != 2)):
            remedy = f"for a yes-or-no model, give {flag('task', 'binary')}"
            log.warning("With one class the accuracy gate sees no loss; %s.", remedy)
            return "classification", f"its one output has `score: {score}`"
        return "binary", "the model gives one value"
    if wanted.labels is None and wanted.score is None:
        if model.is_headless:
            return "embedding", "the model has no head"
        if last_step != "softmax" and (output.detach().norm(dim=1) - 1).abs().max() < 1e-4:
            return "embedding", "its outputs have a length of 1"
    if last_step == "sigmoid" or score == "sigmoid":
        return "multilabel", "a sigmoid scores each class by itself"
    if wanted.threshold is not None and width == 2:
        return "binary", "it has two classes and a threshold"
    return "classification", f"the model gives {width} values"


def _check_fit(task: str, width: int, last_step: LastStep) -> None:
    if task == "binary" and width > 2:
        remedy = "use classification or multilabel"
        raise UsageError(f"{flag('task', task)} needs one output or two, and the model has {width}; {remedy}.")
    if task == "multilabel" and last_step == "softmax":
        remedy = f"use {flag('task', 'classification')}"
        raise UsageError(f"The model ends in a softmax, so its classes exclude each other; {remedy}.")


def _score(task: str, width: int, wanted: ModelSettings, model: LoadedModel) -> Score:
    """Chooses what turns the logits into scores. Unless the task needs a certain one, the user and the model say."""
    score = wanted.score or model.score
    if task == "multilabel" or (task == "binary" and width == 1):
        if wanted.score == "none":
            raise UsageError(f"{flag('task', task)} needs scores from 0 to 1, and gets logits; leave out `score`.")
        return "sigmoid"
    if task == "binary" and score == "none":
        return "softmax"
    if score == "softmax" and width == 1:
        raise UsageError(f"The model gives one value, whose softmax is always 1; use {flag('task', 'binary')}.")
    return score


def are_probabilities(values: Tensor) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def apparent_activation(values: Tensor, axis: int) -> Activation | None:
    """Names the activation that could have given these values, with the classes along `axis`."""
    if not are_probabilities(values):
        return None
    sums_to_one = values.shape[axis] > 1 and torch.allclose(values.sum(dim=axis), torch.tensor(1.0), atol=1e-4)
    return "softmax" if sums_to_one else "sigmoid"


def last_step_of(output: Tensor) -> LastStep:
    """Names the last operation, where the values bear it out. `output` must come from inputs that need gradients."""
    node = output.grad_fn
    while node is not None and _PASSING.match(node.name()):
        node = next((source for source, _ in node.next_functions if source is not None), None)
    name = "" if node is None else node.name()

    values = output.detach().float().reshape(len(output) if output.ndim else 1, -1)
    activation = apparent_activation(values, axis=1)
    if activation == "softmax":
        return "softmax"
    if activation and name.startswith(("Sigmoid", "Softmax")):  # one column of a softmax is a probability by itself
        return "sigmoid"
    if name.startswith("LogSoftmax"):
        return "log_softmax"
    return "layer" if _LAYER.match(name) else "other"


def is_straight_from_a_layer(output: Tensor) -> bool:
    """Tells whether nothing at all comes after the last linear layer or convolution, not even a factor or an offset."""
    return output.grad_fn is not None and _LAYER.match(output.grad_fn.name()) is not None
