"""What an export asked for and measured, as the manifest stores it."""

from typing import Literal

from pydantic import Field

from deploykit.core.precision import Precision
from deploykit.core.schema import Spec

Verdict = Literal["pass", "warn", "fail", "skipped"]
GateOutcome = Literal["passed", "undecided", "failed", "not measured"]
StageKind = Literal["front end", "float engine", "simulation", "int8 engine"]
"""In the order that an input passes through them."""


class Check(Spec):
    """One comparison between two stages, on the same inputs."""

    kind: StageKind
    stage: str
    verdict: Verdict
    error: float | None = None
    """None where nothing could be measured."""
    limit: float | None = None
    top1_agreement: float | None = None
    note: str = ""
    """The likely cause of a failure, or why the stage was skipped."""


class Estimate(Spec):
    """A fraction, with its 95% interval, against the least that is wanted."""

    measure: Literal["top-1 kept", "agreement"]
    value: float
    interval: tuple[float, float]
    wanted: float
    inputs_to_decide: int | None = None
    """If it is undecided: about how many inputs that fall as these did would decide it, unless that is millions."""

    @property
    def verdict(self) -> Verdict:
        """`warn` means undecided: what is wanted lies inside the interval."""
        low, high = self.interval
        if low >= self.wanted:
            return "pass"
        return "fail" if high < self.wanted else "warn"

    def __str__(self) -> str:
        what = "keeps {:.1%} of float top-1" if self.measure == "top-1 kept" else "gives float's class on {:.1%}"
        low, high = self.interval
        return f"{what.format(self.value)} (95% interval {low:.1%} to {high:.1%}; wanted {self.wanted:.1%})"


class Accuracy(Spec):
    """The compiled engine against the reference, from file bytes."""

    count: int
    runtime: str
    precision: Precision
    top1_agreement: float
    gate: Estimate
    failed: int = 0
    metrics: dict[str, float] = Field(default_factory=dict)
    float_metrics: dict[str, float] = Field(default_factory=dict)
    """The task's metrics of the engine and of the reference. Both are empty without labels."""
    top1: float | None = None
    top5: float | None = None
    float_top1: float | None = None
    float_top5: float | None = None
    """These four repeat a classifier's metrics, under the keys that they have in format 1."""
    simulated_top1: float | None = None
    overlap: int = 0
    """How many of the inputs were also there to be fitted on."""
    graph: str | None = None
    device: str | None = None
    """Format 1 recorded neither the graph nor the device."""
    float_near_chance: bool = False

    @property
    def verdict(self) -> Verdict:
        """The gate's, where the gate means something. Float has no loss to measure, and chance has none to show."""
        verdict = "pass" if self.precision == "float32" else self.gate.verdict
        if verdict == "pass" and self.float_near_chance:
            return "warn"
        return verdict

    @property
    def doubt(self) -> str:
        """Why the verdict is undecided, as a clause."""
        if self.float_near_chance:
            return "the float model itself scores near chance; check the class order, the preprocessing and the weights"
        too_few = f"{self.count} inputs are too few to tell" if self.count > 1 else "one input cannot tell"
        if self.gate.inputs_to_decide:
            return f"{too_few}; a --val of about {self.gate.inputs_to_decide:,} would decide"
        return f"{too_few}, so near to what is wanted; measure with a far larger --val"

    def __str__(self) -> str:
        parts = []
        if self.top1 is not None:
            parts.append(f"top-1 {self.top1:.2%}, top-5 {self.top5:.2%}")
        if self.precision != "float32":
            if self.top1 is not None:
                parts.append(f"float has {self.float_top1:.2%} and {self.float_top5:.2%}")
            if self.simulated_top1 is not None:
                parts.append(f"the simulation has {self.simulated_top1:.2%}")
            parts.append(f"the engine {self.gate}")
        inputs = f"{self.count} inputs"
        if self.failed:
            inputs += f", {self.failed} of them unreadable"
        engine = f"{self.precision} on {self.runtime}"
        if self.graph:
            engine = f"{self.graph} graph in {engine}"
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

    def __str__(self) -> str:
        ratio = f"{self.precision} runs at {self.rate / self.float_rate:.2f} times the speed of {self.float_precision}"
        return f"{ratio} ({self.rate:.1f} and {self.float_rate:.1f} a second, {self.runtime}, {self.hardware})"


class GateLimits(Spec):
    """What the accuracy gate asks for."""

    kept: float = 0.99
    agreement: float = 0.9
