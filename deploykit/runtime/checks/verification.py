"""`deploykit verify` by itself: what can be checked without torch or the model's code, and what the export stored."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.common.bundle.graphs import FULL
from deploykit.common.bundle.measurements import Accuracy, Check, GateOutcome
from deploykit.common.bundle.probes import Probes
from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets.dataset import Dataset
from deploykit.common.host.machine import CPU, Device
from deploykit.errors import UnavailableError
from deploykit.runtime.checks.baseline import open_baseline
from deploykit.runtime.checks.engine_stages import check_engines
from deploykit.runtime.checks.pairings import Pairing, all_pairings, target_gpu_pairing
from deploykit.runtime.checks.pixel_stages import check_front_ends, check_front_ends_on_files
from deploykit.runtime.checks.report import renew
from deploykit.runtime.checks.review import Review
from deploykit.runtime.engines.onnxruntime import OnnxRuntime
from deploykit.runtime.engines.parity import failure, in_order
from deploykit.runtime.engines.registry import load

log = logging.getLogger(__name__)

_FILES = 16


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if the bundle passed, and otherwise `failure` says why."""

    checks: tuple[Check, ...]
    """The stages that were run or skipped on this machine."""
    stored: tuple[Check, ...]
    """The export's rows for the stages that were not run here."""
    measured_accuracy: Accuracy | None
    """What the gate measured on the given data, in the worst of the precisions that may answer on this machine.

    It is None without data, and after a failed stage.
    """
    stored_accuracy: Accuracy | None
    """What the export measured, or None if it measured nothing."""
    outcome: GateOutcome
    """The verdict on `accuracy`: passed, undecided, failed or not measured."""
    strict: bool = False
    """Whether only the outcome `passed` lets the bundle pass."""
    lacks_float_graph: bool = False
    """Whether `pack` has left the float graph out, so that accuracy can no longer be compared with it."""

    @property
    def accuracy(self) -> Accuracy | None:
        """The accuracy on the given data, or else the one that the export measured."""
        return self.measured_accuracy or self.stored_accuracy

    @property
    def stages(self) -> tuple[Check, ...]:
        """The rows of `checks` and `stored` together, in the order that an input passes through the stages."""
        return tuple(in_order([*self.checks, *self.stored]))

    @property
    def failure(self) -> str | None:
        """Why the bundle did not pass, as a sentence, or None if it passed."""
        for check in self.stages:
            if check.verdict == "fail":
                return failure(check)
        measured = self.measured_accuracy
        if measured and measured.verdict == "fail":
            return f"The accuracy gate failed: the engine {measured.gate}; export again, gated on this data."
        if self.strict and self.outcome != "passed":
            return f"A strict check wants the verdict passed, and it is {self.outcome}; verify with more data."
        return None

    @property
    def passed(self) -> bool:
        """Whether no stage failed and the given data did not fail the gate. See also `strict`."""
        return self.failure is None

    def __bool__(self) -> bool:
        """Returns `passed`, so that `assert verify(bundle)` can fail."""
        return self.passed

    def to_dict(self) -> dict[str, object]:
        """Returns what `verify --json` prints."""
        stages = [check.model_dump() | {"stored": check in self.stored} for check in self.stages]
        described = None
        if accuracy := self.accuracy:
            judged = {"verdict": accuracy.verdict, "outcome": self.outcome, "stored": self.measured_accuracy is None}
            described = accuracy.model_dump(mode="json") | judged
        return {"passed": self.passed, "stages": stages, "accuracy": described}


def verify(
    bundle: Bundle,
    data: Dataset | None,
    device: str,
    baseline: Path | None,
    strict: bool,
    answers: Path | None,
    save: bool,
    pictures: bool,
) -> Verification:
    manifest, place = bundle.manifest, Device.parse(device)
    bundle.check_hashes()
    in_production = open_baseline(baseline, manifest.make_task(), data, device) if baseline else None
    pairings = all_pairings(bundle, place, with_torch=False)
    probes = {graph.variant: [Probes.of(bundle, graph.variant)] for graph in manifest.graphs.values()}
    of_engines = check_engines(bundle, pairings, probes, target=target_gpu_pairing(bundle, place))
    if all(check.verdict == "skipped" for check in of_engines):
        raise UnavailableError("No runtime is installed, so nothing can be verified; see `deploykit doctor`.")
    checks = [*check_front_ends(bundle, probes[FULL], place), *of_engines]

    accuracy = None
    if data and all(check.verdict != "fail" for check in checks):
        checks += _check_on_files(bundle, data, pairings, place)
        review = Review(bundle, data, place, in_production)
        if answers:
            review.open(answers, add_questions=False)
        accuracy, evidence = review.judge()
        if save and all(check.verdict != "fail" for check in checks):
            renew(bundle, accuracy, evidence.measured, review.labels, pictures)

    # A stage that could not run here is shown as the export found it.
    ran = {check.stage for check in checks if check.verdict != "skipped"}
    stored = [check for check in manifest.checks if check.stage not in ran and check.verdict != "skipped"]
    stored_stages = {check.stage for check in stored}
    checks = [check for check in checks if check.stage not in stored_stages]
    outcome = manifest.outcome_of(accuracy or manifest.accuracy)
    return Verification(
        tuple(checks),
        tuple(stored),
        accuracy,
        manifest.accuracy,
        outcome,
        strict,
        lacks_float_graph=not manifest.reference,
    )


def _check_on_files(bundle: Bundle, data: Dataset, pairings: Sequence[Pairing], device: Device) -> Iterator[Check]:
    """Checks the stages on a user's files. The CPU front end and ONNX Runtime, which is exact, stand in for torch."""
    count = max(2, _FILES // (bundle.manifest.input.frames or 1))
    checks, pixels = check_front_ends_on_files(bundle, data, count, device)
    yield from checks

    pixels = pixels[:count]
    of_full = [pairing for pairing in pairings if pairing.graph.variant == FULL]
    on_the_cpu = [pairing for pairing in of_full if pairing.runtime is OnnxRuntime and pairing.device == CPU]
    stand_ins = [pairing for pairing in on_the_cpu if pairing.graph.precision != "float16"]
    if not all(pairing.is_installed for pairing in stand_ins):
        log.info("The engines are not compared with each other on your files, because that needs ONNX Runtime.")
        return
    outputs = {graph.kind.grid: load(runtime, graph, CPU).run(pixels) for graph, runtime, _ in stand_ins}
    expected = Probes(pixels, outputs[None], {grid: each for grid, each in outputs.items() if grid})
    tested = [pairing for pairing in of_full if pairing not in stand_ins]
    yield from check_engines(bundle, tested, {FULL: [expected]}, on_files=True)
