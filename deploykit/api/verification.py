"""`deploykit.verify`."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from deploykit.api.data import open_for_bundle
from deploykit.common.bundle.measurements import Accuracy, Check, GateOutcome
from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets.python_data import Data
from deploykit.common.host.machine import Device
from deploykit.errors import UsageError
from deploykit.runtime.checks.baseline import open_baseline
from deploykit.runtime.checks.report import renew
from deploykit.runtime.checks.review import Review, check_reviewable, gather_evidence, worst_verdict
from deploykit.runtime.checks.verification import check_stages
from deploykit.runtime.engines.parity import failure, in_order
from deploykit.spelling import flag


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if the bundle passed."""

    checks: tuple[Check, ...]
    """The stages that were run or skipped on this machine."""
    stored: tuple[Check, ...]
    """The export's rows for the stages that were not run here."""
    measured_accuracy: Accuracy | None
    """On the given data, in the worst precision that may answer here. None without data, or after a failed stage."""
    stored_accuracy: Accuracy | None
    """What the export measured, if anything."""
    outcome: GateOutcome
    """The verdict on `accuracy`: passed, undecided, failed or not measured."""
    strict: bool = False
    """Whether only the outcome `passed` lets the bundle pass."""
    lacks_float_graph: bool = False
    """Whether `pack` has left the float graph out."""

    @property
    def accuracy(self) -> Accuracy | None:
        """`measured_accuracy`, or else `stored_accuracy`."""
        return self.measured_accuracy or self.stored_accuracy

    @property
    def stages(self) -> tuple[Check, ...]:
        """`checks` and `stored`, in the order that an input passes through them."""
        return tuple(in_order([*self.checks, *self.stored]))

    @property
    def failure(self) -> str | None:
        """Why the bundle did not pass, as a sentence."""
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
    bundle: str | os.PathLike[str],
    data: Data | None = None,
    *,
    device: str = "auto",
    strict: bool = False,
    baseline: str | os.PathLike[str] | None = None,
    answers: str | os.PathLike[str] | None = None,
    keep: float | None = None,
    save: bool = False,
    pictures: bool = False,
) -> Verification:
    """Checks a bundle on this machine, stage by stage. A check that fails is reported, and not raised.

    Args:
        data: Your own inputs, for the accuracy gate. The bundle must then hold its float graph.
        strict: Pass only if the gate's verdict is `passed`.
        baseline: The bundle in production, whose metrics must also be kept.
        answers: The labels from `deploykit review`, in place of any that `data` has.
        keep: The fraction of float's metrics to keep. Default: the bundle's.
        save: Store the new verdict in the bundle, and renew its report, unless a stage fails.
        pictures: Show the inputs whose answer changed in that report.

    Example:
        >>> result = verify("bundle")
        >>> result.passed, result.outcome, result.accuracy.metrics
    """
    if data is None and (answers is not None or keep is not None or save):
        raise UsageError(f"{flag('answers')}, {flag('keep')} and {flag('save')} are for the gate, so give it data.")
    if pictures and not save:
        raise UsageError(f"{flag('pictures', True)} adds to the report, so give {flag('save', True)} too.")
    opened = Bundle.open(bundle) if data is None else open_for_gate(bundle, keep)
    manifest, place = opened.manifest, Device.parse(device)
    if answers is not None:
        check_reviewable(opened, Path(answers), must_exist=True)
    dataset = None if data is None else open_for_bundle(data, manifest, labelled=answers is None)
    opened.check_hashes()
    in_production = None if baseline is None else open_baseline(Path(baseline), manifest.make_task(), dataset, device)
    checks, stored = check_stages(opened, dataset, place)

    accuracy = None
    if dataset and all(check.verdict != "fail" for check in checks):
        reviewed = {}
        if answers is None:
            accuracy, evidence = worst_verdict(gather_evidence(opened, dataset, place, in_production), {})
        else:
            review = Review(opened, dataset, place, in_production)
            review.open(Path(answers), add_questions=False)
            accuracy, evidence = review.judge()
            reviewed = review.labels
        if save:
            renew(opened, accuracy, evidence.measured, reviewed, pictures)
    outcome = manifest.outcome_of(accuracy or manifest.accuracy)
    return Verification(checks, stored, accuracy, manifest.accuracy, outcome, strict, not manifest.reference)


def open_for_gate(bundle: str | os.PathLike[str], keep: float | None) -> Bundle:
    """Opens a bundle that can be compared with float, and asks it to `keep` this much, in memory only."""
    opened = Bundle.open(bundle)
    if opened.manifest.reference is None:
        raise UsageError(
            f"{opened.folder} was packed without its float graph, so nothing can be compared with float on this data; "
            "verify the whole bundle on it, or measure this one with `deploykit eval`."
        )
    if keep is None:
        return opened
    if not 0 <= keep <= 1:
        raise UsageError(f"{flag('keep')} must be from 0 to 1, not {keep}.")
    limits = opened.manifest.gate.model_copy(update={"kept": keep, "agreement": None})
    return replace(opened, manifest=opened.manifest.model_copy(update={"gate": limits}))
