"""Numbers that measure something, such as angles, or a map of them, such as depth.

Each value may have a unit of its own, so the gate scales each by itself before it averages them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from deploykit.common.core.geometry import Framing
from deploykit.common.core.outputs import Outputs, OutputSpec
from deploykit.common.tasks.base import Decisions, Metrics, Scorecard, Shown, Task
from deploykit.common.tasks.comparisons import R2_AGAINST_FLOAT, Comparison, ExpectedLoss, WholeSetMetric
from deploykit.common.tasks.scores import NEAR_CHANCE
from deploykit.errors import UsageError, join_first
from deploykit.results import Result
from deploykit.spelling import flag

VALUES = "values"
Values: TypeAlias = NDArray[np.float32]
Samples: TypeAlias = NDArray[np.float64]
"""The last two axes are the values, or a map's channels, and the places at which each was taken."""

_MOST_PLACES = 4096  # of a map's channel; a validation set's whole maps would take gigabytes
_LEAST_SPREAD = 1e-3  # of a value's size, for one that hardly varies
_SAME_VALUES = 0.05  # of their size
_ANSWERS_FOR_AN_ERROR = 10  # a measured error tells about as much as this many right or wrong answers


class Regression(Task):
    """An answer is the model's output as it is. A decision is that as `Samples`, with a part of a large map."""

    name = "regression"
    main_metric = "r2"
    label_kind = "numbers"
    vector_key = VALUES

    @property
    def outputs(self) -> tuple[OutputSpec, ...]:
        return (OutputSpec(name=VALUES, shape=(self.meaning.width, *self.meaning.locations)),)

    def merge(
        self, answers: Iterable[Values], framings: Sequence[Framing] = (), frames: Sequence[int] | None = None
    ) -> Values:
        """Averages the numbers of a video's frames, and stacks their maps."""
        rows = list(answers)
        if self.meaning.locates and (frames or len(rows) > 1):
            return np.stack(rows)
        return np.asarray(super().merge(rows))

    def show(self, answers: Sequence[Values], topk: int) -> list[Shown]:
        return [Shown(values=each.copy() if self.meaning.locates else tuple(each.tolist())) for each in answers]

    def text_lines(self, result: Result) -> Iterator[str]:
        for name, cell in zip(self.csv_columns, self.csv_rows(result)[0], strict=True):
            yield f"{cell:>12}  {name}"
        if self.meaning.locates:
            yield f"of a map of shape {np.shape(np.asarray(result.values))}, which --output FILE.npy saves"

    @property
    def csv_columns(self) -> list[str]:
        if self.meaning.locates:
            return ["min", "mean", "max"]
        return [label if self.classes.named else f"v{label}" for label in self.classes.labels]

    def csv_rows(self, result: Result) -> list[list[object]]:
        values = np.asarray(result.values)
        shown = (values.min(), values.mean(), values.max()) if self.meaning.locates else values
        return [[f"{value:.7g}" for value in shown]]

    def as_array(self, answers: Sequence[Values]) -> Values:
        if any(each.shape != self.outputs[0].shape for each in answers):
            raise UsageError("A tensor holds one map for each input, and a video has several; send its frames.")
        return super().as_array(answers)

    def decide(self, answers: Sequence[Values]) -> list[Values]:
        """Keeps the same random places of every map, and of a video's maps the middle one."""
        shape = self.outputs[0].shape
        channels = 1 if len(shape) == 2 else shape[0]
        count = int(np.prod(shape)) // channels
        places = np.random.default_rng(0).choice(count, min(count, _MOST_PLACES), replace=False)
        stacks = (each.reshape(-1, channels, count) for each in answers)
        return [stack[len(stack) // 2][:, places] for stack in stacks]

    def agree(self, first: Values, second: Values) -> bool:
        return bool(np.linalg.norm(first - second) <= _SAME_VALUES * np.linalg.norm(second))

    def metrics(self, decisions: Decisions, labels: Sequence[Values]) -> Metrics:
        """Averages each metric over the values, as scikit-learn does."""
        return {name: float(each.mean()) for name, each in self._metrics_of_values(decisions, labels).items()}

    def by_class(self, decisions: Decisions, labels: Sequence[Values]) -> dict[int, Scorecard]:
        metrics = self._metrics_of_values(decisions, labels)
        if "r2" not in metrics:
            return {}
        scorecards = {}
        for index in range(len(self.classes.labels)):
            own = {name: metrics[name][index].item() for name in reversed(metrics)}
            scorecards[index] = Scorecard.of(decisions, range(len(labels)), own)
        return scorecards

    def _metrics_of_values(self, decisions: Decisions, labels: Sequence[Values]) -> dict[str, Samples]:
        truth = self._truth(labels)
        errors = _errors(decisions, truth)
        squared, variance = np.square(errors).mean(axis=(0, 2)), truth.var(axis=(0, 2))
        metrics = {"mae": np.abs(errors).mean(axis=(0, 2)), "rmse": np.sqrt(squared)}
        if truth[:, 0].size > 1:
            metrics["r2"] = 1 - np.divide(squared, variance, out=np.sign(squared), where=variance > 0)
        return metrics

    def _truth(self, labels: Sequence[Values]) -> Samples:
        check_label_shape(labels[0].shape, self.outputs[0].shape)
        return np.array(self.decide(labels), np.float64)

    def compare_on_labels(
        self, ours: Decisions, theirs: Decisions, labels: Sequence[Values], their_task: Task
    ) -> list[Comparison]:
        """Judges the reference's error over ours, so that keeping 99% lets an error grow by about 1%."""
        truth, comparisons = self._truth(labels), list[Comparison]()
        errors = [np.abs(_errors(each, truth)) for each in (ours, theirs)]
        if not errors[1].any(axis=(0, 2)).all():  # a value without any error has none to compare with
            return []
        for title, power in (("accuracy by MAE", 1), ("accuracy by RMSE", 2)):
            our_losses, their_losses = ((each**power).mean(axis=2) for each in errors)
            comparisons.append(_kept(title, _error_ratio(our_losses, their_losses, power), len(labels)))
        return comparisons

    def compare_without_labels(self, ours: Decisions, theirs: Decisions) -> list[Comparison]:
        pairs = [(own, other) for own, other in zip(ours, theirs, strict=True) if other is not None]
        losses = self.expected_loss(*zip(*pairs, strict=True)).losses
        return [_kept(R2_AGAINST_FLOAT, lambda drawn: float(1 - drawn @ losses / drawn.sum()), len(losses))]

    def expected_loss(self, ours: Decisions, theirs: Sequence[Values]) -> ExpectedLoss:
        """Divides the squared error by the reference's variance, which is the share of R² that such noise costs."""
        reference = np.array(theirs, np.float64)
        least = _LEAST_SPREAD**2 * np.square(reference).mean(axis=(0, 2)) + 1e-20
        variance = np.maximum(reference.var(axis=(0, 2)), least)
        return ExpectedLoss.of("R²", (np.square(_errors(ours, reference)).mean(axis=2) / variance).mean(axis=1))

    def distance_from_float(self, actual: Outputs, expected: Outputs) -> float:
        """Takes the spread over the inputs, since that between an input's values says nothing of their units."""
        if not np.isfinite(actual[VALUES]).all():
            return np.inf
        ours, theirs = (self.decide(self.answers(each)) for each in (actual, expected))
        return float(np.sqrt(self.expected_loss(ours, theirs).value))

    def is_near_chance(self, metrics: Metrics, labels: Sequence[Values]) -> bool:
        return metrics.get("r2", 1) < NEAR_CHANCE

    def doubt_about_labels(self, decisions: Decisions, labels: Sequence[Values]) -> str | None:
        if not self.is_near_chance(metrics := self.metrics(decisions, labels), labels):
            return None
        return (
            f"has an R² of {metrics['r2']:.2f} on these {len(labels)} inputs, and their mean would have 0. The likely "
            f"causes are the labels' units and order, the preprocessing (check it with {flag('transform')}) and the "
            "weights."
        )

    def describe(self, decision: Values, reference: Values) -> str:
        if self.meaning.locates:
            return f"mean difference {np.abs(decision - reference).mean():.3g}"
        return self.describe_label(decision, ())

    def describe_label(self, label: Values, names: Sequence[str]) -> str:
        return "" if self.meaning.locates else join_first(f"{value:.4g}" for value in label.ravel())


def check_label_shape(label: Sequence[int], output: Sequence[int]) -> None:
    """Raises UsageError unless the two shapes differ only in axes of length 1."""
    if [side for side in label if side > 1] != [side for side in output if side > 1]:
        raise UsageError(f"A label has the shape {tuple(label)}; give it that of the model's output, {tuple(output)}.")


def _errors(decisions: Decisions, truth: Samples) -> Samples:
    """Subtracts the truth. An input that failed counts as if the answer had been the mean."""
    guess = truth.mean(axis=0)
    return np.asarray([guess if each is None else each for each in decisions] - truth)


def _error_ratio(ours: Samples, theirs: Samples, power: int) -> Callable[[NDArray[np.int64]], float]:
    """Takes each input's error in each value, raised to `power`. Every value's growth counts alike."""
    return lambda drawn: float(1 / np.mean(((drawn @ ours + 1e-30) / (drawn @ theirs + 1e-30)) ** (1 / power)))


def _kept(title: str, fraction: Callable[[NDArray[np.int64]], float], inputs: int) -> WholeSetMetric:
    return WholeSetMetric(title, fraction, lambda _: 1, inputs, rarest=_ANSWERS_FOR_AN_ERROR * inputs)
