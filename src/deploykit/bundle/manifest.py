"""The schema of `manifest.json`. Stored data: a change here needs a new format version and a migration."""

from typing import Annotated, Final, Literal

from pydantic import Field

from deploykit.errors import some
from deploykit.spec import Classes, InputSpec, Precision, Preprocessing, Quant, Sampling, Score, Spec, Target

FORMAT: Final = "deploykit-bundle"
FORMAT_VERSION = 2
"""Format 2 only adds fields, and their defaults are what format 1 meant."""
MANIFEST_FILE = "manifest.json"
PROBES_FILE = "probes.npz"
TABLE_FILE = "calibration.json"
REPORT_FILE = "report.html"

GraphName = Literal["float", "cpu", "gpu", "torchscript", "program"]
Verdict = Literal["pass", "warn", "fail", "skipped"]
Outcome = Literal["passed", "undecided", "failed", "not measured"]
StageKind = Literal["front end", "float engine", "simulation", "int8 engine"]
"""In the order that an input passes through them."""
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class FileRecord(Spec):
    sha256: str
    size: int


class Graph(Spec):
    file: FileName
    precision: Precision


class WeightSource(Spec):
    """Where weights came from and, for a checkpoint, what became of each tensor."""

    source: str
    sha256: str | None = None
    prefix: str = ""
    loaded: tuple[str, ...] = ()
    renamed: dict[str, str] = Field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    mismatched: dict[str, str] = Field(default_factory=dict)
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()

    def __str__(self) -> str:
        named = {
            "renamed": [f"{old} -> {new}" for old, new in self.renamed.items()],
            "ignored": self.ignored,
            "mismatched": [f"{key} is {misfit}" for key, misfit in self.mismatched.items()],
            "missing": self.missing,
            "unexpected": self.unexpected,
        }
        parts = [f"{len(keys)} {fate} ({some(keys, 3)})" for fate, keys in named.items() if keys]
        if not self.loaded and not parts:
            return self.source
        under = f", under {self.prefix.rstrip('.')!r}" if self.prefix else ""
        return f"{self.source}{under}: {'; '.join([f'{len(self.loaded)} tensors loaded', *parts])}"


class Origin(Spec):
    """Where the network and its weights came from."""

    name: str
    weights: tuple[WeightSource, ...]
    weights_sha256: str
    random_weights: tuple[str, ...] = ()
    """The tensors that `--allow-random-weights` let through."""


class Quantization(Spec):
    method: Quant
    target: Target
    data: Literal["generated", "files", "table"] | None = None
    """What the thresholds came from."""
    learned: Literal["nothing", "thresholds", "thresholds and weights"] = "nothing"
    """What PACT changed in the bundle; nothing if the calibrated start did better."""
    bits: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The width of the weights and of the input, for each layer where one is below 8."""
    float_layers: tuple[str, ...] = ()
    """The layers that the recipe or the repair left in float."""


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


class Gate(Spec):
    """A share, with its 95% interval, against the least that is wanted."""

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
    """The compiled engine against the float graph, from file bytes. Top-1 and top-5 need labels."""

    count: int
    runtime: str
    precision: Precision
    top1_agreement: float
    gate: Gate
    failed: int = 0
    top1: float | None = None
    top5: float | None = None
    float_top1: float | None = None
    float_top5: float | None = None
    simulated_top1: float | None = None
    overlap: int = 0
    """How many of the inputs were also there to be fitted on."""
    graph: GraphName | None = None
    device: str | None = None
    """Format 1 recorded neither the graph nor the device."""
    float_near_chance: bool = False

    @property
    def verdict(self) -> Verdict:
        """The gate's, where the gate means something. Float has no loss to measure, and chance has none to show."""
        verdict = "pass" if self.precision == "float32" else self.gate.verdict
        return "warn" if verdict == "pass" and self.float_near_chance else verdict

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
        parts = [] if self.top1 is None else [f"top-1 {self.top1:.2%}, top-5 {self.top5:.2%}"]
        if self.precision != "float32":
            parts += [] if self.top1 is None else [f"float has {self.float_top1:.2%} and {self.float_top5:.2%}"]
            parts += [] if self.simulated_top1 is None else [f"the simulation has {self.simulated_top1:.2%}"]
            parts.append(f"the engine {self.gate}")
        graph = f"{self.graph} graph in " if self.graph else ""
        unread = f", {self.failed} of them unreadable" if self.failed else ""
        engine = f"{graph}{self.precision} on {self.runtime}"
        return f"{'; '.join(parts) or 'no labels'} ({self.count} inputs{unread}, {engine})"


class Speed(Spec):
    """Inputs a second of the network alone, on the machine that exported."""

    runtime: str
    hardware: str
    precision: Precision
    rate: float
    float_rate: float

    def __str__(self) -> str:
        ratio = f"{self.precision} runs at {self.rate / self.float_rate:.2f} times the speed of float32"
        return f"{ratio} ({self.rate:.1f} and {self.float_rate:.1f} a second, {self.runtime}, {self.hardware})"


class Thresholds(Spec):
    """What the accuracy gate asks for."""

    kept: float = 0.99
    agreement: float = 0.9


class Manifest(Spec):
    format: Literal["deploykit-bundle"] = FORMAT
    format_version: int = FORMAT_VERSION
    deploykit_version: str
    model: Origin
    input: InputSpec
    preprocessing: Preprocessing
    sampling: Sampling
    score: Score
    quantization: Quantization
    graphs: dict[GraphName, Graph]
    files: dict[FileName, FileRecord]
    gate: Thresholds = Thresholds()
    checks: tuple[Check, ...] = ()
    accuracy: Accuracy | None = None
    speed: Speed | None = None
    classes: Classes

    def outcome_of(self, accuracy: Accuracy | None) -> Outcome:
        """The verdict on this bundle's accuracy, in a word."""
        # deploykit 0.1 could measure a quantized bundle with its float graph, which shows nothing.
        if accuracy is None or (accuracy.precision == "float32" and self.quantization.method != "none"):
            return "not measured"
        outcomes: dict[Verdict, Outcome] = {"pass": "passed", "warn": "undecided", "fail": "failed"}
        return outcomes[accuracy.verdict]

    def sha256_of(self, graph: GraphName) -> str:
        return self.files[self.graphs[graph].file].sha256
