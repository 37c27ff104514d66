"""What the rest of deploykit may ask about a network's outputs. Only a task looks inside them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.classes import Classes
from deploykit.common.core.geometry import Framing
from deploykit.common.core.outputs import Meaning, Outputs, OutputSpec, TaskName
from deploykit.common.tasks.comparisons import Agreement, Comparison, ExpectedLoss
from deploykit.results import Prediction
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
}


def title_of(metric: str) -> str:
    """How a key of `Metrics` is written in a sentence. A user's own metric keeps its name."""
    return METRIC_TITLES.get(metric, metric)


class Shown(NamedTuple):
    """What users see of an answer."""

    predictions: tuple[Prediction, ...] = ()
    embedding: tuple[float, ...] | None = None
    mask: NDArray[Any] | None = None


class Served(NamedTuple):
    """The tensor in which the Open Inference Protocol returns answers."""

    name: str
    shape: tuple[int, ...]
    """Without the batch axis. A size that differs between answers is -1."""


class Scorecard(NamedTuple):
    inputs: int
    failed: int
    """How many of the inputs gave no answer."""
    metrics: Metrics


class Task(ABC):
    """Decodes outputs, compares two models, and measures one against labels."""

    name: ClassVar[TaskName]
    main_metric: ClassVar[str]
    """The key of `metrics` that ranks checkpoints. Higher is better."""
    label_kind: ClassVar[str] = "class"

    def __init__(self, classes: Classes, meaning: Meaning) -> None:
        self.classes = classes
        self.meaning = meaning

    @property
    @abstractmethod
    def outputs(self) -> tuple[OutputSpec, ...]:
        """What a graph for this task returns."""

    # From outputs to results

    @abstractmethod
    def answers(self, outputs: Outputs) -> Sequence[Answer]:
        """An answer for each row of a batch of finite outputs."""

    def merge(
        self, answers: Sequence[Answer], framings: Sequence[Framing] = (), frames: Sequence[int] | None = None
    ) -> Answer:
        """The answer for a whole input, from those for its rows. A video fills several.

        Args:
            answers: What `answers` gave for each row.
            framings: For a task that locates, where the source lies in each row. Without them, boxes and masks stay
                on the network's own scale, which is enough to compare two models.
            frames: For a video, the index of each row's frame.
        """
        if len(answers) == 1:
            return answers[0]
        return np.mean(answers, axis=0)

    def confidence(self, answer: Answer) -> float:
        """How sure the answer is. A cascade hands the inputs that are below its threshold to the next variant.

        It is 0 for a task that cannot tell, so that the last variant always answers.
        """
        return 0

    @abstractmethod
    def show(self, answers: Sequence[Answer], topk: int) -> list[Shown]:
        """What users see of each answer. It takes a whole batch, which costs far less for each input."""

    @property
    @abstractmethod
    def served(self) -> Served:
        """The name and the shape of `as_array`."""

    def as_array(self, answers: Sequence[Answer]) -> NDArray[np.float32]:
        """A batch of answers as one tensor."""
        return np.array(answers, np.float32)

    @property
    def onnx_operator(self) -> str | None:
        """The ONNX operator that turns the graph's output into one score for each class, if there is such a one."""
        return None

    # Comparing and measuring

    @abstractmethod
    def decide(self, answers: Sequence[Answer]) -> Sequence[Decision]:
        """What evaluation keeps of each answer."""

    @abstractmethod
    def agree(self, first: Decision, second: Decision) -> bool:
        """Whether a user would get the same result from both."""

    @abstractmethod
    def metrics(self, decisions: Decisions, labels: Sequence[Label]) -> Metrics:
        """The task's metrics of one model."""

    @abstractmethod
    def by_class(self, decisions: Decisions, labels: Sequence[Label]) -> dict[int, Scorecard]:
        """An evaluation for each class that has inputs. Its first metric is the one that ranks the classes."""

    @abstractmethod
    def compare_on_labels(
        self, ours: Decisions, theirs: Decisions, labels: Sequence[Label], their_task: "Task"
    ) -> list[Comparison]:
        """What the gate judges where there are labels. Empty if these labels leave every metric undefined.

        `their_task` is of the same kind as this one, but a baseline may have another threshold or width.
        """

    @abstractmethod
    def compare_without_labels(self, ours: Decisions, theirs: Decisions) -> list[Agreement]:
        """What the gate judges otherwise. It leaves out the inputs that the reference, `theirs`, failed on."""

    @abstractmethod
    def is_near_chance(self, metrics: Metrics, labels: Sequence[Label]) -> bool:
        """Whether guessing would score about as well, so that keeping these metrics shows nothing."""

    def doubt_about_labels(self, decisions: Decisions, labels: Sequence[Label]) -> str | None:
        """If the scores suggest a mix-up: the rest of a sentence that starts with the model's name."""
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

    def for_users_metric(self, answers: Sequence[Answer]) -> NDArray[np.float32]:
        """The answers in the form that scikit-learn's metrics take as `y_score`."""
        return self.as_array(answers)

    # For reports

    def class_of(self, decision: Decision | None) -> int | None:
        """The one class that was decided on. None if there is no decision, or the task picks no single class."""
        return None

    @abstractmethod
    def describe(self, decision: Decision, reference: Decision) -> str:
        """A decision in a few words, to stand beside the reference's for the same input."""

    def picture_of(self, decision: Decision) -> Shown | None:
        """The boxes or the mask of a decision, to draw on its input. None if the task gives neither."""
        return None

    def describe_label(self, label: Label, names: Sequence[str]) -> str:
        """A label in a few words. `names` are those of the classes."""
        return names[label]


def count_failed(decisions: Decisions) -> int:
    return sum(decision is None for decision in decisions)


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
