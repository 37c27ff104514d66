"""The schema of `manifest.json`. Stored data: a change here needs a new format version and a migration."""

from typing import Annotated, Final, Literal

from pydantic import Field

from deploykit.bundle.measurements import Accuracy, Check, GateLimits, GateOutcome, Speed, Verdict
from deploykit.bundle.origin import Origin
from deploykit.core.classes import Classes
from deploykit.core.inputs import InputSpec
from deploykit.core.outputs import Score
from deploykit.core.precision import Precision, Quant, Target
from deploykit.core.preprocessing import Preprocessing
from deploykit.core.sampling import Sampling
from deploykit.core.schema import Spec

FORMAT: Final = "deploykit-bundle"
FORMAT_VERSION = 2
"""Format 2 only adds fields, and their defaults are what format 1 meant."""
MANIFEST_FILE = "manifest.json"
PROBES_FILE = "probes.npz"
TABLE_FILE = "calibration.json"
REPORT_FILE = "report.html"

GraphName = Literal["float", "cpu", "gpu", "torchscript", "program"]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class FileRecord(Spec):
    sha256: str
    size: int


class Graph(Spec):
    file: FileName
    precision: Precision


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
    gate: GateLimits = GateLimits()
    checks: tuple[Check, ...] = ()
    accuracy: Accuracy | None = None
    speed: Speed | None = None
    classes: Classes

    def outcome_of(self, accuracy: Accuracy | None) -> GateOutcome:
        """The verdict on this bundle's accuracy, in a word."""
        # deploykit 0.1 could measure a quantized bundle with its float graph, which shows nothing.
        if accuracy is None or (accuracy.precision == "float32" and self.quantization.method != "none"):
            return "not measured"
        outcomes: dict[Verdict, GateOutcome] = {"pass": "passed", "warn": "undecided", "fail": "failed"}
        return outcomes[accuracy.verdict]

    def sha256_of(self, graph: GraphName) -> str:
        return self.files[self.graphs[graph].file].sha256
