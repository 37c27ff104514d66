"""What the rest of deploykit may ask about a network's outputs. Only a task looks inside them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.classes import Classes
from deploykit.common.core.geometry import Framing
from deploykit.common.core.outputs import LOGITS, Meaning, Outputs, OutputSpec, relative_error
from deploykit.common.core.preprocessing import Tiling
from deploykit.common.tasks.comparisons import Comparison, ExpectedLoss, Tally
from deploykit.common.tasks.drawing import Canvas
from deploykit.results import Prediction, Result
from deploykit.spelling import flag

Answer: TypeAlias = Any
"""All that the network says about one input, in a form of the task's own. For a classifier, every class's score."""

Decision: TypeAlias = Any
"""The part of an answer that evaluation keeps for each input. For a classifier, the five best classes."""

Decisions: TypeAlias = Sequence[Decision | None]
"""None stands for an input that could not be read, or whose output is not finite. It counts as wrong."""

Label: TypeAlias = Any
"""What is known to be true of one input. For a classifier, the index of its class."""

Metrics: TypeAlias = dict[str, float]
"""A metric that the data leaves undefined, such as AUC without any positives, is absent."""

METRIC_TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "balanced": "mean recall",
    "auc": "AUC",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "map": "mAP",
    "ap": "AP",
    "ap50": "AP50",
    "recall_at_1": "recall@1",
    "miou": "mIoU",
    "iou": "IoU",
    "pixel_accuracy": "pixel accuracy",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
}


def title_of(metric: str) -> str:
    """Returns how a key of `Metrics` is written in a sentence. Any other metric keeps its name."""
    return METRIC_TITLES.get(metric, metric)


def format_metric(metric: str, value: float, decimals: int = 2) -> str:
    """Writes a fraction as a percentage, and a regressor's metric as a plain number."""
    return f"{value:.4g}" if metric in ("mae", "rmse", "r2") else f"{value:.{decimals}%}"


class Shown(NamedTuple):
    """What users see of an answer: the fields of a `Result` that come from the task."""

    predictions: tuple[Prediction, ...] = ()
    embedding: tuple[float, ...] | None = None
    mask: NDArray[Any] | None = None
    extras: Mapping[str, Any] | None = None
    """For a new kind of result. Each is a key of the JSON, so give plain numbers and lists. Arrays stay in Python."""
    values: tuple[float, ...] | NDArray[Any] | None = None


class Scorecard(NamedTuple):
    inputs: int
    failed: int
    """How many of the inputs gave no answer."""
    metrics: Metrics

    @classmethod
    def of(cls, decisions: Decisions, positions: Iterable[int], metrics: Metrics) -> Self:
        """Counts the inputs at these positions, on which the metrics were measured."""
        failed = [decisions[position] is None for position in positions]
        return cls(len(failed), sum(failed), metrics)


class Task(ABC):
    """Decodes outputs, prints and draws results, compares two models, and measures one against labels."""

    name: ClassVar[str]
    main_metric: ClassVar[str]
    """The key of `metrics` that ranks checkpoints. Higher is better."""
    label_kind: ClassVar[str] = "class"
    scores_classes: ClassVar[bool] = False
    """Whether an answer is one score for each class, as a classifier's is."""
    tallies: ClassVar[tuple[Tally, ...]] = ()
    """What the gate can judge from the inputs that differ, by `classes_of`. Without any, there is no `review`."""
    draws: ClassVar[bool] = False
    """Whether it has `draw` and `picture_of`, for `predict --draw` and the report."""
    has_masks: ClassVar[bool] = False
    """Whether it has `masks_as_png`, for `predict --masks` and the server's `mask`."""
    tiling: ClassVar[Tiling | None] = None
    """How `--tile` cuts an image, if `merge` can join tiles."""
    vector_key: ClassVar[str | None] = None
    """The key of a result's JSON, and of `served`, whose values fill a row of `predict --output FILE.npy`."""
    topk_warning: ClassVar[str | None] = None
    """What `predict` says if it is given `--topk`."""

    def __init__(self, classes: Classes, meaning: Meaning) -> None:
        self.classes = classes
        self.meaning = meaning

    @property
    def outputs(self) -> tuple[OutputSpec, ...]:
        """What a graph for this task returns. By default, a logit for each class, at each of any `locations`."""
        return (OutputSpec(name=LOGITS, shape=(self.meaning.width, *self.meaning.locations)),)

    @property
    def threshold(self) -> float | None:
        """The least score that counts as a yes, if the task has one."""
        return self.meaning.threshold

    # From outputs to results

    def answers(self, outputs: Outputs) -> Sequence[Answer]:
        """Returns an answer for each row of a batch of finite outputs. By default it is the row of the first output."""
        return list(outputs[self.outputs[0].name])

    def merge(
        self, answers: Iterable[Answer], framings: Sequence[Framing] = (), frames: Sequence[int] | None = None
    ) -> Answer:
        """Returns the answer for a whole input, from those for its rows. A video fills several, and so do tiles.

        Args:
            answers: What `answers` gave for each row. Those of tiles are computed as they are drawn.
            framings: For a task that locates, where the source lies in each row. Without them, boxes and masks stay
                on the network's own scale, which is enough to compare two models.
            frames: For a video, the index of each row's frame.
        """
        rows = list(answers)
        return rows[0] if len(rows) == 1 else np.mean(rows, axis=0)

    def confidence(self, answer: Answer) -> float:
        """Returns how sure the answer is. A cascade hands the inputs below its threshold to the next variant.

        It is 0 for a task that cannot tell, so that the last variant always answers.
        """
        return 0

    @abstractmethod
    def show(self, answers: Sequence[Answer], topk: int) -> list[Shown]:
        """Returns what users see of each answer. It takes a whole batch, which costs far less for each input."""

    def show_only(self, answers: Sequence[Answer], topk: int | None, classes: Collection[int]) -> list[Shown]:
        """Returns what `show` does, without the other classes. `topk` counts those that are left."""
        return [
            shown._replace(predictions=tuple(each for each in shown.predictions if each.index in classes)[:topk])
            for shown in self.show(answers, len(self.classes.labels))
        ]

    # Printing, drawing and serving results

    def text_lines(self, result: Result) -> Iterator[str]:
        """Yields what `predict` prints under the name of an input."""
        if not result.predictions:
            yield "nothing reaches the threshold"
        for entry in result.predictions:
            yield f"{entry.score:7.4f}  {entry.label} [{entry.index}]"

    @property
    def csv_columns(self) -> list[str]:
        """The names of the cells of `csv_rows`. Those under `label` are users' text, which the writer makes safe."""
        return ["rank", "index", "label", "score"]

    def csv_rows(self, result: Result) -> list[list[object]]:
        return [[rank, each.index, each.label, f"{each.score:.6g}"] for rank, each in enumerate(result.predictions, 1)]

    def draw(self, canvas: Canvas, result: Result, position: int) -> None:
        """Draws a result on its photo, or on the frame of its video at this position of `result.frames`."""
        raise NotImplementedError

    def masks_as_png(self, result: Result) -> list[bytes]:
        """Returns a PNG for the photo, or for each of `result.frames`."""
        raise NotImplementedError

    @property
    def served(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of `as_tensors`. A size that differs between answers is -1."""
        return {self.outputs[0].name: self.outputs[0].shape}

    def as_tensors(self, answer: Answer) -> dict[str, NDArray[np.float32]]:
        """Returns the tensors in which the Open Inference Protocol gives an answer, without the batch axis."""
        return {next(iter(self.served)): self.as_array([answer])[0]}

    def as_array(self, answers: Sequence[Answer]) -> NDArray[np.float32]:
        """Stacks a batch of answers."""
        return np.array(answers, np.float32)

    # Comparing and measuring

    @abstractmethod
    def decide(self, answers: Sequence[Answer]) -> Sequence[Decision]:
        """Returns what evaluation keeps of each answer."""

    @abstractmethod
    def agree(self, first: Decision, second: Decision) -> bool:
        """Tells whether a user would get the same result from both."""

    @abstractmethod
    def metrics(self, decisions: Decisions, labels: Sequence[Label]) -> Metrics:
        """Computes the task's metrics of one model."""

    @abstractmethod
    def by_class(self, decisions: Decisions, labels: Sequence[Label]) -> dict[int, Scorecard]:
        """Evaluates each class that has inputs. The first metric is the one that ranks the classes."""

    @abstractmethod
    def compare_on_labels(
        self, ours: Decisions, theirs: Decisions, labels: Sequence[Label], their_task: "Task"
    ) -> list[Comparison]:
        """Returns what the gate judges where there are labels. Empty if these labels leave every metric undefined.

        `their_task` is of the same kind as this one, but a baseline may have another threshold or width.
        """

    @abstractmethod
    def compare_without_labels(self, ours: Decisions, theirs: Decisions) -> Sequence[Comparison]:
        """Returns what the gate judges otherwise, without the inputs that the reference, `theirs`, failed on."""

    @abstractmethod
    def is_near_chance(self, metrics: Metrics, labels: Sequence[Label]) -> bool:
        """Tells whether guessing would score about as well, so that keeping these metrics shows nothing."""

    def doubt_about_labels(self, decisions: Decisions, labels: Sequence[Label]) -> str | None:
        """Returns the rest of a sentence that starts with the model's name, if the scores suggest a mix-up."""
        metrics = self.metrics(decisions, labels)
        if not self.is_near_chance(metrics, labels):
            return None
        return (
            f"scores {metrics[self.main_metric]:.1%} in {title_of(self.main_metric)} on these {len(labels)} inputs, "
            f"which is near chance. {causes_of_chance()}"
        )

    @abstractmethod
    def expected_loss(self, ours: Sequence[Decision], theirs: Sequence[Decision]) -> ExpectedLoss:
        """Estimates, without labels, how much of the reference's main metric ours loses. No decision is None."""

    def distance_from_float(self, actual: Outputs, expected: Outputs) -> float:
        """Returns the error of a batch, relative to the spread of float's outputs. Without data, it judges int8."""
        return relative_error(actual, expected)

    def for_users_metric(self, answers: Sequence[Answer]) -> NDArray[np.float32]:
        """Returns the answers in the form that scikit-learn's metrics take as `y_score`."""
        return self.as_array(answers)

    # For reports

    def class_of(self, decision: Decision | None) -> int | None:
        """Returns the one class that was decided on. None without a decision, or if the task picks no single one."""
        return None

    def classes_of(self, decision: Decision | None) -> frozenset[int]:
        """Returns all the classes that were decided on."""
        decided = self.class_of(decision)
        return frozenset(() if decided is None else [decided])

    @abstractmethod
    def describe(self, decision: Decision, reference: Decision) -> str:
        """Puts a decision in a few words, to stand beside the reference's for the same input."""

    def picture_of(self, decision: Decision) -> Shown:
        """Returns what the report draws of a decision."""
        raise NotImplementedError

    def describe_label(self, label: Label, names: Sequence[str]) -> str:
        """Puts a label in a few words. `names` are those of the classes."""
        return names[label]


def positions_by_label(labels: Sequence[int]) -> dict[int, list[int]]:
    positions: dict[int, list[int]] = {}
    for position, label in enumerate(labels):
        positions.setdefault(label, []).append(position)
    return positions


def causes_of_chance() -> str:
    return (
        f"The likely causes are the class order ({flag('labels')}), the preprocessing ({flag('mean')}, {flag('std')}, "
        f"{flag('resize')}; check it with {flag('transform')}) and the weights."
    )
