"""What the rest of deploykit may ask about a network's outputs. Only a task looks inside them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from deploykit.core.classes import Classes
from deploykit.core.outputs import Outputs, OutputSpec
from deploykit.results import Prediction

TaskName = Literal["classification"]

Answer: TypeAlias = Any
"""All that the network says about one input, in a form of the task's own. For a classifier, every class's score."""

Decision: TypeAlias = Any
"""The small part of an answer that evaluation keeps for each input. For a classifier, the five best classes."""

Label: TypeAlias = Any
"""What is known to be true of one input. For a classifier, the index of its class."""

Metrics: TypeAlias = dict[str, float]

METRIC_TITLES = {"top1": "top-1", "top5": "top-5"}
"""How each key of `Metrics` is written in a sentence."""


class Task(ABC):
    """Decodes outputs, compares two models, and measures one against labels.

    Where a sequence of decisions holds None, that input could not be read or gave an output that is not finite.
    """

    name: ClassVar[TaskName]
    main_metric: ClassVar[str]
    """The key of `metrics` that ranks checkpoints. Higher is better."""

    def __init__(self, classes: Classes) -> None:
        self.classes = classes

    @property
    @abstractmethod
    def outputs(self) -> tuple[OutputSpec, ...]:
        """What a graph for this task returns."""

    # From outputs to results

    @abstractmethod
    def answers(self, outputs: Outputs) -> Sequence[Answer]:
        """An answer for each row of a batch of finite outputs."""

    @abstractmethod
    def merge(self, answers: Sequence[Answer]) -> Answer:
        """One answer for an input that fills several rows, as the frames of a video do."""

    @abstractmethod
    def confidence(self, answer: Answer) -> float:
        """How sure the answer is. A cascade hands the inputs that are below its threshold to the next variant."""

    @abstractmethod
    def predictions(self, answers: Sequence[Answer], topk: int) -> list[tuple[Prediction, ...]]:
        """What users see of each answer, best first. It takes a whole batch, which costs far less for each input."""

    @abstractmethod
    def served_tensors(self, answers: Sequence[Answer]) -> Outputs:
        """A batch of answers as the tensors that the Open Inference Protocol returns."""

    @property
    @abstractmethod
    def onnx_operator(self) -> str:
        """The ONNX operator that computes the served tensor from the graph's output, for a Triton repository."""

    # Comparing and measuring

    @abstractmethod
    def decide(self, answers: Sequence[Answer]) -> Sequence[Decision]:
        """What evaluation keeps of each answer."""

    @abstractmethod
    def agree(self, first: Decision, second: Decision) -> bool:
        """Whether a user would get the same result from both."""

    @abstractmethod
    def is_right(self, decision: Decision, label: Label) -> bool:
        """Whether the decision counts as right in the main metric."""

    @abstractmethod
    def metrics(self, decisions: Sequence[Decision | None], labels: Sequence[Label]) -> Metrics:
        """An input without a decision counts as wrong."""

    @abstractmethod
    def is_near_chance(self, metrics: Metrics) -> bool:
        """Whether guessing would score about as well, so that keeping these metrics shows nothing."""

    @abstractmethod
    def doubt_about_labels(self, decisions: Sequence[Decision | None], labels: Sequence[Label]) -> str | None:
        """If the scores suggest a mix-up: the rest of a sentence that starts with the model's name."""

    @abstractmethod
    def expected_loss(self, outputs: Outputs, reference: Outputs) -> float:
        """Estimates, without labels, the fraction of the reference's main metric that `outputs` lose."""

    # For reports

    @abstractmethod
    def describe(self, decision: Decision) -> str:
        """A decision in a few words."""

    @abstractmethod
    def describe_label(self, label: Label) -> str:
        """A label in a few words."""
