"""The schema of `manifest.json`. A change to a released format needs a new version, and a step in `migration.py`."""

from dataclasses import fields, replace
from datetime import datetime
from typing import Any, Final, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from deploykit.common.bundle.graphs import FULL, FileName, Graph, GraphKind
from deploykit.common.bundle.measurements import Acceleration, Accuracy, Check, GateLimits, GateOutcome, Speed, Verdict
from deploykit.common.bundle.origin import Origin
from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.outputs import Meaning, OutputSpec
from deploykit.common.core.precision import Quant, Target
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.sampling import Sampling
from deploykit.common.core.schema import Spec
from deploykit.common.tasks.base import Task
from deploykit.common.tasks.registry import TASKS, make_task

FORMAT: Final = "deploykit-bundle"
FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"
TABLE_FILE = "calibration.json"
REPORT_FILE = "report.html"

Learned = Literal["nothing", "thresholds", "thresholds and weights"]

_KEYS_OF_MEANING = {each.name: each.name for each in fields(Meaning)}
_KEYS_OF_MEANING |= {"final_activation": "inside", "locations": "places"}
OUTCOMES: dict[Verdict, GateOutcome] = {"pass": "passed", "warn": "undecided", "fail": "failed"}


class FileRecord(Spec):
    sha256: str
    size: int


class Variant(Spec):
    """One network of the cascade. Each is tried in turn, until one is sure enough of its answer."""

    name: FileName = FULL
    description: str = ""
    """How it differs from the reference, in words."""
    input: InputSpec | None = None
    preprocessing: Preprocessing | None = None
    outputs: tuple[OutputSpec, ...] | None = None
    origin: Origin | None = None
    """This and the three before it are None where they are the reference's."""
    least_confidence: float | None = None
    """Below this, it hands an input to the next variant. None for the last one, which always answers."""
    max_novelty: float | None = None
    """It also hands on an input whose output `novelty` is above this."""


class Quantization(Spec):
    method: Quant
    target: Target
    data: Literal["generated", "files", "table"] | None = None
    """What the thresholds came from."""
    learned: Learned = "nothing"
    """What PACT changed in the bundle; nothing if the calibrated start did better."""
    bits: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The width of the weights and of the input, for each layer where one is below 8."""
    float_layers: tuple[str, ...] = ()
    """The layers that the recipe or the repair left in float."""


class Packing(Spec):
    target: Target
    source_version: str
    """The version of the whole bundle that it was packed from."""
    opset: int | None = None
    """The newest opset that its graphs use, if they were converted."""


class Manifest(Spec):
    format: Literal["deploykit-bundle"] = FORMAT
    format_version: int = FORMAT_VERSION
    """The version that the bundle was written in. In memory, every manifest has the newest shape."""
    deploykit_version: str
    created: datetime | None
    """When the export began, in UTC. Format 1 did not record it."""
    model: Origin

    meaning: Meaning
    """In the file, its fields stand at the top level."""
    outputs: tuple[OutputSpec, ...] = Field(min_length=1)

    reference: str | None
    """The name of the graph that is the user's float model, untouched. None if `pack` has left it out."""
    input: InputSpec
    preprocessing: Preprocessing
    """This and `input` are the reference's."""
    sampling: Sampling

    variants: tuple[Variant, ...] = Field((Variant(),), min_length=1)
    quantization: Quantization
    graphs: dict[str, Graph]
    files: dict[FileName, FileRecord]
    precisions: dict[Target, tuple[str, ...]] = Field(default_factory=dict)
    """For each target, the precisions that keep the accuracy, with the one that the export found fastest first.
    A target that is not listed has int8 alone, if there is such a graph."""
    packed: Packing | None = None

    gate: GateLimits = GateLimits()
    checks: tuple[Check, ...] = ()
    accuracy: Accuracy | None = None
    earlier_accuracy: Accuracy | None = None
    """The last one with metrics, once `verify --save` has replaced it by a measurement without labels."""
    speed: Speed | None = None
    acceleration: Acceleration | None = None
    has_report: bool = False
    """The report names the version, which is this manifest's hash, so `files` cannot hold the report's."""
    fitted_on: str = ""
    """The inputs that training, calibration, repair or the search used, as `datasets/overlap.py` records them."""
    classes: Classes
    """Last, because it is by far the longest."""

    @model_validator(mode="before")
    @classmethod
    def _gathering_the_meaning(cls, stored: dict[str, Any]) -> dict[str, Any]:
        meaning = {name: stored[key] for name, key in _KEYS_OF_MEANING.items() if key in stored}
        return {"meaning": meaning} | {key: stored[key] for key in stored.keys() - _KEYS_OF_MEANING.values()}

    @model_serializer(mode="wrap")
    def _spreading_the_meaning(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        for key, value in serialize(self).items():
            stored |= {_KEYS_OF_MEANING[name]: value[name] for name in value} if key == "meaning" else {key: value}
        return stored

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.reference not in self.graphs and (self.reference or not self.packed):
            raise ValueError(f"its reference, {self.reference!r}, is not one of its graphs")
        if self.meaning.task not in TASKS:
            raise ValueError(f"this deploykit has no task {self.meaning.task!r}")
        if not self.classes.labels and self.meaning.task not in ("embedding", "regression"):
            raise ValueError("it has no labels")
        for variant in self.variants:
            if all(graph.variant != variant.name for graph in self.graphs.values()):
                raise ValueError(f"the variant {variant.name!r} has no graph")
            if (variant.least_confidence is None) != (variant is self.variants[-1]):
                raise ValueError("every variant needs a least_confidence, except the last")
        return self

    def make_task(self) -> Task:
        return make_task(self.classes, self.meaning)

    def with_threshold(self, threshold: float | None) -> Self:
        return self.model_copy(update={"meaning": replace(self.meaning, threshold=threshold)})

    @property
    def last_variant(self) -> str:
        """The name of the variant that answers when no other is sure."""
        return self.variants[-1].name

    def variant(self, name: str) -> Variant:
        return next((each for each in self.variants if each.name == name), Variant())

    def precisions_for(self, target: Target) -> tuple[str, ...]:
        return self.precisions.get(target, ("int8",))

    def offers(self, kind: GraphKind) -> bool:
        """Tells whether `auto` may take a graph of this kind. Float32 and float16 are always there to fall back on."""
        if kind.grid is None and not kind.in_bfloat16:
            return True
        return kind.label in self.precisions_for(kind.grid or "cpu")

    def outcome_of(self, accuracy: Accuracy | None) -> GateOutcome:
        """Returns the verdict on this bundle's accuracy, in a word."""
        # deploykit 0.1 could measure a quantized bundle with its float graph, which shows nothing.
        answers_in_float = self.quantization.method == "none" or self.precisions_for("cpu")[0] == "float32"
        if accuracy is None or (accuracy.precision == "float32" and not answers_in_float):
            return "not measured"
        return OUTCOMES[accuracy.verdict]
