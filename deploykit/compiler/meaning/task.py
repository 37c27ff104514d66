"""Works out which of a model's outputs is meant, and what it stands for."""

import logging
import re
from dataclasses import dataclass

from torch import Tensor, nn

from deploykit.common.config.sections import ModelSettings
from deploykit.common.core.outputs import Activation, Meaning, Score, TaskName
from deploykit.compiler.objectives.heads import HeadPath, Pooling, head_at, head_name, heads_of, is_rows, tensor_at
from deploykit.compiler.objectives.last_step import LastStep, last_step_of
from deploykit.compiler.sources.loading import LoadedModel
from deploykit.errors import UsageError, join_first
from deploykit.spelling import flag

log = logging.getLogger(__name__)

_EMBEDDING_NAMES = ("embedding", "embeddings", "image_embeds", "pooler_output", "features", "last_hidden_state")
_CLASS_TOKEN = re.compile(r"cls|class_(token|embed)")


@dataclass(frozen=True)
class _Head:
    path: HeadPath
    tensor: Tensor

    @property
    def name(self) -> str:
        return head_name(self.path)

    def __str__(self) -> str:
        return f"{self.name} of shape {('N', *self.tensor.shape[1:])}".replace("'", "")


def read_meaning(returned: object, wanted: ModelSettings, model: LoadedModel) -> tuple[HeadPath, Meaning]:
    """Chooses the output and the task, and says what it chose.

    Args:
        returned: What the model returned for a few inputs that require gradients.
        wanted: What the user said, which is never overruled.
        model: What the model's source knows.

    Raises:
        UsageError: The head or the task that the user named does not fit the model.
        ModelError: No output is a row of values for each input.
    """
    path = _choose_head(returned, wanted, model)
    if path[-1:] == ("last_hidden_state",) and not is_rows(states := tensor_at(returned, path)):
        path = (*path, _pooling(states, model.module))
    output = head_at(returned, path)
    width, last_step = output.shape[1], last_step_of(output)
    task = wanted.task
    if task == "auto":
        task, reason = _guess_task(output, last_step, wanted, model)
        log.info(f"The task is %s, since %s; {flag('task')} chooses another.", task, reason)
    _check_fit(task, width, last_step)
    if task == "embedding":
        if model.classes and model.classes.named and len(model.classes.labels) == width:
            log.warning("These vectors are the logits of %d classes; for features, remove the model's head.", width)
        return path, Meaning(task, width, score="none", threshold=wanted.threshold)

    inside: Activation | None = None
    if last_step in ("softmax", "sigmoid") and wanted.score in (None, "none"):
        inside = "softmax" if last_step == "softmax" else "sigmoid"
        log.info("The model ends in a %s, so its outputs are the scores as they are.", inside)
    elif last_step in ("softmax", "sigmoid"):
        log.warning("The model ends in a %s, and `score: %s` adds another; leave that out.", last_step, wanted.score)
    score: Score = "none" if inside else _score(task, width, wanted, model)
    if score == "softmax" and width == 1:
        raise UsageError(f"The model gives one value, whose softmax is always 1; use {flag('task', 'binary')}.")
    return path, Meaning(task, width, score, inside, wanted.threshold)


def _choose_head(returned: object, wanted: ModelSettings, model: LoadedModel) -> HeadPath:
    heads = [_Head(path, tensor) for path, tensor in heads_of(returned)]
    if wanted.head is None and len(heads) < 2:
        return heads[0].path if heads else ()

    wants_vectors = wanted.task == "embedding" or (wanted.task == "auto" and model.is_headless)
    known_names = _EMBEDDING_NAMES if wants_vectors else ("logits",)
    named = [head for name in known_names for head in heads if head.name == name]
    usable = [head for head in heads if is_rows(head.tensor)] or heads
    fitting = [head for head in usable if _suits(head.tensor, wants_vectors, wanted.class_count)]
    chosen = (named or fitting or usable)[0] if wanted.head is None else _named_head(heads, wanted.head)
    if len(heads) == 1:
        return chosen.path
    log.log(
        logging.INFO if named or wanted.head else logging.WARNING,
        f"The model has %d outputs, and only %s is exported; {flag('head')} chooses another of %s.",
        *(len(heads), chosen, join_first([str(head) for head in heads if head is not chosen], len(heads))),
    )
    return chosen.path


def _pooling(states: Tensor, module: nn.Module) -> Pooling:
    """Without a class token, the first token is only the top left patch."""
    if states.ndim == 3 and any(_CLASS_TOKEN.search(name) for name, _ in module.named_parameters()):
        log.info("The vector is the class token of last_hidden_state.")
        return Pooling.FIRST_TOKEN
    log.info("The model gives no class token, so the vector is the mean of last_hidden_state over the image.")
    return Pooling.MEAN


def _named_head(heads: list[_Head], name: str) -> _Head:
    for head in heads:
        if head.name == name:
            return head
    if name.removeprefix("-").isdecimal() and -len(heads) <= int(name) < len(heads):
        return heads[int(name)]
    if len(heads) == 1:
        raise UsageError(f"The model has no output {name!r}, and only one output at all; leave out {flag('head')}.")
    known = join_first([str(head) for head in heads], 8)
    raise UsageError(f"The model has no output {name!r}; give {flag('head')} a name or an index. It has {known}.")


def _suits(tensor: Tensor, wants_vectors: bool, class_count: int | None) -> bool:
    """Logits come straight from a layer, and features usually from a pooling or a norm."""
    if wants_vectors:
        return last_step_of(tensor) == "other"
    if class_count is not None and tensor.ndim > 1:
        return tensor.shape[1] == class_count or (tensor.shape[1], class_count) == (1, 2)
    return last_step_of(tensor) != "other"


def _guess_task(output: Tensor, last_step: LastStep, wanted: ModelSettings, model: LoadedModel) -> tuple[TaskName, str]:
    """Returns the task, and the reason as a clause."""
    width = output.shape[1]
    score = wanted.score or model.score
    if width == 1:
        if last_step != "sigmoid" and (score == "none" or (wanted.score == "sigmoid" and wanted.class_count != 2)):
            log.warning(
                f"With one class the accuracy gate sees no loss; for a yes-or-no model, give {flag('task', 'binary')}."
            )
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


def _check_fit(task: TaskName, width: int, last_step: LastStep) -> None:
    if task == "binary" and width > 2:
        raise UsageError(
            f"{flag('task', 'binary')} needs one output or two, and the model has {width}; "
            "use classification or multilabel."
        )
    if task == "multilabel" and last_step == "softmax":
        raise UsageError(
            f"The model ends in a softmax, so its classes exclude each other; use {flag('task', 'classification')}."
        )


def _score(task: TaskName, width: int, wanted: ModelSettings, model: LoadedModel) -> Score:
    if task == "classification":
        return wanted.score or model.score
    if task == "multilabel" or width == 1:
        if wanted.score == "none":
            raise UsageError(
                f"{flag('task', task)} needs scores from 0 to 1, and the model gives logits; leave out `score`."
            )
        return "sigmoid"
    return "sigmoid" if (wanted.score or model.score) == "sigmoid" else "softmax"
