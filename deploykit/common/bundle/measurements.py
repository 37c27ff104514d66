"""What an export asked for and measured, as the manifest stores it."""

import shlex
from collections.abc import Sequence
from itertools import starmap
from typing import Literal, NamedTuple

from pydantic import Field, computed_field, model_validator

from deploykit.common.core.precision import Precision
from deploykit.common.core.schema import Spec
from deploykit.common.tasks.base import format_metric, title_of
from deploykit.common.tasks.comparisons import R2_AGAINST_FLOAT
from deploykit.spelling import flag

Verdict = Literal["pass", "warn", "fail", "skipped"]
WORST_FIRST = ("fail", "warn", "pass")
GateOutcome = Literal["passed", "undecided", "failed", "not measured"]
StageKind = Literal["front end", "adapter", "float engine", "simulation", "int8 engine"]
"""In the order that an input passes through them."""
EstimateKind = Literal["kept", "agreement", "cosine", "bound", "expected"]

_AGREEMENT_PHRASES = {
    "agreement": "gives float's class on {:.1%}",
    "agreement on positives": "agrees on {:.1%} of float's positives",
    "agreement on negatives": "agrees on {:.1%} of float's negatives",
    "tag overlap": "shares {:.1%} of its tags with float",
    "matched boxes": "shares {:.1%} of its boxes with float",
    "equal pixels": "gives float's class on {:.1%} of the pixels",
    "foreground overlap": "overlaps float's smaller regions by {:.1%}",
    "cosine": "has a mean cosine of {:.2%} with float",
}


class Check(Spec):
    """One comparison between two stages, on the same inputs."""

    kind: StageKind
    """Which part is checked: `front end`, `adapter`, `float engine`, `simulation` or `int8 engine`."""
    stage: str
    """The two things that were compared, in words."""
    verdict: Verdict
    """`pass`, `warn`, `fail` or `skipped`."""
    error: float | None = None
    """How far the two stages differ, or None where nothing could be measured."""
    limit: float | None = None
    """The limit that `error` is judged against, in the same unit."""
    top1_agreement: float | None = None
    """The fraction of the inputs on which both stages give the same result, where that was measured."""
    note: str = ""
    """The likely cause of a failure, or why the stage was skipped."""


class Estimate(Spec):
    """A fraction, with its 95% interval, against the least that is wanted."""

    kind: EstimateKind
    """`kept` is a metric on labels. `agreement` and `cosine` compare with float, against the gate's settings of
    those names. `bound` is an agreement so high that it would prove the metric kept, and `expected` is what the scores
    suggest where nothing is proved."""
    measure: str
    """A metric followed by "kept", such as "top-1 kept", or a comparison with float, such as "agreement"."""
    metric: str | None = None
    """For `kept` and `expected`, the title of the metric."""
    value: float
    """The measured fraction."""
    interval: tuple[float, float]
    """The lower and the upper end of the 95% interval."""
    wanted: float
    """The fraction that is wanted. To pass, the lower end of `interval` must reach it."""
    inputs_to_decide: int | None = None
    """If it is undecided: about how many inputs that fall as these did would decide it, unless that is millions."""
    against: Literal["float", "baseline"] = "float"
    """What the engine was compared with: `float` or `baseline`."""

    @property
    def verdict(self) -> Verdict:
        """`pass` or `fail`, or `warn` if it is undecided because what is wanted lies inside the interval."""
        low, high = self.interval
        if low >= self.wanted:
            return "pass"
        if self.kind == "expected":
            return "fail" if 1 - self.value > doubtful_loss(1 - self.wanted) else "warn"
        return "fail" if high < self.wanted and self.kind != "bound" else "warn"

    @property
    def falls_short(self) -> bool:
        """Whether it has failed, or is below what is wanted. An undecided metric is left to the `expected` one."""
        return self.verdict == "fail" or (self.kind not in ("kept", "bound") and self.value < self.wanted)

    @property
    def setting(self) -> str:
        """The field of the recipe's `gate` that holds what is wanted."""
        return self.kind if self.kind in ("agreement", "cosine") else "kept"

    def __str__(self) -> str:
        low, high = self.interval
        if self.metric == R2_AGAINST_FLOAT:
            error, least, most, allowed = (
                f"{max(0, 1 - r2) ** 0.5:.1%}" for r2 in (self.value, high, low, self.wanted)
            )
            return f"differs from float by {error} of its spread (95% interval {least} to {most}; allowed {allowed})"
        interval = f"95% interval {low:.1%} to {high:.1%}"
        agrees = _AGREEMENT_PHRASES.get(self.measure, "agrees with float to {:.1%}").format(self.value)
        if self.kind == "bound":
            return f"{agrees} ({interval})"
        if self.metric:
            verb = "probably keeps" if self.kind == "expected" else "keeps"
            whose = "float" if self.against == "float" else "the baseline's"
            found = f"{verb} {self.value:.1%} of {whose} {self.metric}"
        else:
            found = agrees
        return f"{found} ({interval}; wanted {self.wanted:.1%})"


def doubtful_loss(allowed: float) -> float:
    """Returns the estimated loss from which an engine is probably bad. Estimates are rough, so it has a margin."""
    return 1.5 * allowed + 0.005


def worst_of(estimates: Sequence[Estimate]) -> Estimate:
    """Picks the estimate that decides: the one with the worst verdict, and then the one that is furthest short."""
    return min(estimates, key=lambda each: (WORST_FIRST.index(each.verdict), each.value - each.wanted))


class Level(NamedTuple):
    """On labelled inputs: how many answers the float model gave that a metric counts, and how many were right."""

    inputs: int
    given: float
    right: float


class Differences(Spec):
    """The inputs on which the engine and the float model give different answers."""

    inputs: int
    """How many inputs count as evidence. Copies do not, nor those that were fitted on."""
    differing: int
    """How many of them get different answers."""
    labelled: int
    """How many of those have a label."""
    to_label: int | None = None
    """If it is undecided: about how many more labels would pass an engine that is as good as float."""
    inputs_to_decide: int | None = None
    """About how many inputs that would take, labelled or not, if it takes more than there are."""


class Profile(Spec):
    """How the engine's answers fell. A server compares its own with these."""

    classes: dict[int, int]
    """How many results began with each class. The index -1 stands for those without any."""
    confidence: tuple[tuple[float, int], ...]
    """Each decile of the results' first scores, with how many of them were no higher."""
    brightness: tuple[tuple[float, int], ...] = ()
    """The same for the inputs' mean levels, if they were known."""
    handed_on: int
    """How many answers came from the last variant."""


class Accuracy(Spec):
    """The compiled engine against the reference, from file bytes."""

    data: str | None = None
    """The name of the folder or file, without the folders above it."""
    count: int
    """How many inputs were measured."""
    runtime: str
    """The library that ran the engine."""
    precision: Precision
    """The precision of the engine."""
    top1_agreement: float
    """The fraction of the inputs on which the engine and the reference give the same result."""
    gate: Estimate
    """The one of `gates` that decides."""
    gates: tuple[Estimate, ...] = ()
    """Everything that was judged. A float32 engine is the reference, so it is judged only against a baseline."""
    failed: int = 0
    """How many of the inputs the reference gave no answer for, such as unreadable files."""
    threshold: float | None = None
    """What the metrics were measured at. The bundle may have been given another threshold since."""
    handed_on: int | None = None
    """If a cascade was measured: how many of the inputs its last variant answered."""
    metrics: dict[str, float] = Field(default_factory=dict)
    """The task's metrics of the engine. It is empty without labels."""
    float_metrics: dict[str, float] = Field(default_factory=dict)
    """The task's metrics of the float reference. It is empty without labels."""
    baseline_metrics: dict[str, float] = Field(default_factory=dict)
    """The task's metrics of the baseline. It is empty without labels or without a baseline."""
    simulated_top1: float | None = None
    """The top-1 of the quantized simulation in PyTorch, if the export measured it."""
    overlap: int = 0
    """How many of the inputs were also fitted on. They can fail an engine, but never pass it."""
    graph: str | None = None
    """The name of the graph that was measured. Format 1 did not record it."""
    device: str | None = None
    """Where the engine ran. Format 1 did not record it."""
    precision_label: str | None = None
    """The engine's entry in the manifest's `precisions`, such as `int8+bfloat16`. Formats 1 and 2 did not record it."""
    float_near_chance: bool = False
    """Whether the float model itself scores near chance, so that the gate can show no loss."""
    differences: Differences | None = None
    """For a model that `deploykit review` takes, the inputs whose answer differs from float's."""
    levels: dict[str, Level] = Field(default_factory=dict)
    """For each metric of the review, what labels have shown of the float model: inputs, answers and right ones."""
    profile: Profile | None = None
    """How the engine's answers fell."""

    @model_validator(mode="before")
    @classmethod
    def _without_computed_fields(cls, stored: object) -> object:
        """Drops the keys that a manifest holds for the readers of format 1."""
        if not isinstance(stored, dict):
            return stored
        return {key: value for key, value in stored.items() if key not in cls.model_computed_fields}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top1(self) -> float | None:
        """A classifier's `metrics["top1"]`."""
        return self.metrics.get("top1")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top5(self) -> float | None:
        """A classifier's `metrics["top5"]`."""
        return self.metrics.get("top5")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def float_top1(self) -> float | None:
        """A classifier's `float_metrics["top1"]`."""
        return self.float_metrics.get("top1")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def float_top5(self) -> float | None:
        """A classifier's `float_metrics["top5"]`."""
        return self.float_metrics.get("top5")

    @property
    def verdict(self) -> Verdict:
        """The worst of the gates. Neither a float model near chance nor inputs that were fitted on can show a pass."""
        verdict = self.gate.verdict if self.gates else "pass"
        if verdict == "pass" and (self.float_near_chance or self._was_fitted_on):
            return "warn"
        return verdict

    @property
    def _was_fitted_on(self) -> bool:
        return bool(self.gates) and self.overlap >= self.count - self.failed

    @property
    def doubt(self) -> str:
        """Why the verdict is undecided, as a clause."""
        return self.doubt_with("DATA", "--answers answers.csv")

    def doubt_with(self, data: str, options: str) -> str:
        """Returns `doubt`, with these arguments in the command that it advises."""
        if self.float_near_chance:
            return "the float model itself scores near chance; check the class order, the preprocessing and the weights"
        if self._was_fitted_on:
            return "the model was fitted on all of these inputs; measure it on others"
        if (found := self.differences) and found.inputs_to_decide:
            labels = f"only the {found.to_label:,} or so" if found.to_label else "any"
            return (
                f"the inputs are too few to tell; gather about {found.inputs_to_decide:,} without labels, "
                f"and label {labels} on which the engine and float differ, with `deploykit review FOLDER {options}`"
            )
        if found and found.to_label:
            return (
                f"the engine and float differ on {found.differing:,} of {found.inputs:,} inputs; "
                f"label about {found.to_label:,} of those, with `deploykit review {shlex.quote(data)} {options}`"
            )
        if self.gate.kind == "bound" and self.gate.value < self.gate.wanted:
            return (
                "without labels, nothing tells whether the answers that differ are worse; "
                f"give a labelled {flag('val')}"
            )
        too_few = f"{self.count} inputs are too few to tell" if self.count > 1 else "one input cannot tell"
        needed = [gate.inputs_to_decide for gate in self.gates if gate.verdict == "warn" and gate.kind != "expected"]
        if needed and all(needed):
            return f"{too_few}; a {flag('val')} of about {max(filter(None, needed)):,} would decide"
        return f"{too_few}, so near to what is wanted; measure with a far larger {flag('val')}"

    def __str__(self) -> str:
        parts = []
        if self.metrics:
            figures = (f"{title_of(name)} {format_metric(name, value)}" for name, value in self.metrics.items())
            parts.append(", ".join(figures))
            if self.precision != "float32":
                parts.append(f"float has {', '.join(starmap(format_metric, self.float_metrics.items()))}")
        if self.simulated_top1 is not None:
            parts.append(f"the simulation has {self.simulated_top1:.2%}")
        if self.gates:
            found = (f"by a rough estimate {each}" if each.kind == "expected" else str(each) for each in self.gates)
            parts.append(f"the engine {', and '.join(found)}")
        inputs = f"{self.count} inputs"
        if self.overlap:
            inputs += f", {self.overlap} of them fitted on"
        if self.failed:
            inputs += f", {self.failed} of them unreadable"
        if self.differences and self.differences.labelled and not self.metrics:
            inputs += f", {self.differences.labelled} of them labelled in a review"
        if self.threshold is not None:
            inputs += f", threshold {self.threshold:.4g}"
        engine = f"{self.precision_label or self.precision} on {self.runtime}"
        if self.graph:
            engine = f"{self.graph} graph in {engine}"
        if self.handed_on is not None:
            engine = f"a cascade that handed {self.handed_on} on to the {engine}"
        return f"{'; '.join(parts) or 'no labels'} ({inputs}, {engine})"


class Speed(Spec):
    """Inputs a second of the network alone, on the machine that exported."""

    runtime: str
    hardware: str
    precision: Precision
    rate: float
    float_rate: float
    float_precision: Precision = "float32"
    """What `float_rate` was measured in: the best that the device offers without quantizing."""
    precision_label: str | None = None
    """As in `Accuracy`."""

    def __str__(self) -> str:
        label = self.precision_label or self.precision
        ratio = f"{label} runs at {self.rate / self.float_rate:.2f} times the speed of {self.float_precision}"
        return f"{ratio} ({self.rate:.1f} and {self.float_rate:.1f} inputs/s, {self.runtime}, {self.hardware})"


class Acceleration(Spec):
    """What `--accelerate` came to. Either it has a reason for adding no variant, or it has all the other fields."""

    reason_for_none: str | None = None
    speedup: float | None = None
    """Of the cascade over the full variant alone, from file to answer, on the machine that exported."""
    handed_on: float | None = None
    """The fraction of the gate's inputs that the full variant answered."""
    searched: int | None = None
    """How many inputs the search judged its candidates on. None of them is among the gate's."""
    rejected: int | None = None
    """How many faster plans the gate rejected before it accepted this one."""

    def __str__(self) -> str:
        if self.reason_for_none:
            return f"none, since {self.reason_for_none}"
        return (
            f"{self.speedup:.2f} times as fast as the full model alone from file to answer, "
            f"with {self.handed_on:.0%} of the inputs handed on"
        )


class GateLimits(Spec):
    """What the accuracy gate asks for."""

    kept: float = 0.99
    agreement: float | None = None
    """If it is set, it is all that counts without labels."""
    cosine: float = 0.98

    @property
    def allowed_loss(self) -> float:
        """The fraction of the float model's metric that may be lost, if no labels measure it."""
        return 1 - min(self.kept, 1 if self.agreement is None else self.agreement)
