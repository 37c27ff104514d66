"""`deploykit.verify`."""

import os
from dataclasses import replace
from pathlib import Path

from deploykit.api.data import open_for_bundle
from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets.python_data import Data
from deploykit.errors import UsageError
from deploykit.runtime.checks import verification
from deploykit.runtime.checks.review import check_reviewable
from deploykit.runtime.checks.verification import Verification
from deploykit.spelling import flag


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
    """Checks a bundle on this machine, stage by stage. A check that fails is reported in the result, and not raised.

    Args:
        bundle: The folder that `export` wrote.
        data: Your own inputs, on which the accuracy gate runs. Without them, the result has the export's accuracy.
        device: `cpu`, `cuda`, `cuda:N` or `auto`.
        strict: Pass only if the accuracy gate's verdict is `passed`, and not if it is undecided or not measured.
        baseline: The bundle in production, whose metrics must also be kept.
        answers: The labels from `deploykit review`. Any labels of `data` itself are then not read.
        keep: The fraction of float's metrics to keep. Default: the bundle's.
        save: Store the new verdict in the bundle, and renew its report. Nothing is stored if a stage fails.
        pictures: Show the inputs whose answer changed in that report.

    Returns:
        Each stage's check and the accuracy. The result is true if the bundle passed.

    Raises:
        BundleError: The bundle is missing, damaged or of a newer format.
        UsageError: An argument is wrong, or `data` is given for a bundle that was packed without its float graph.
        UnavailableError: No runtime is installed.

    Example:
        >>> result = verify("bundle")
        >>> result.passed, result.outcome, result.accuracy.metrics
    """
    if data is None and (answers is not None or keep is not None or save):
        raise UsageError(f"{flag('answers')}, {flag('keep')} and {flag('save')} are for the gate, so give it data.")
    if pictures and not save:
        raise UsageError(f"{flag('pictures', True)} adds to the report, so give {flag('save', True)} too.")
    opened = Bundle.open(bundle) if data is None else open_for_gate(bundle, keep)
    in_production, answered = (None if path is None else Path(path) for path in (baseline, answers))
    if answered:
        check_reviewable(opened, answered, must_exist=True)
    dataset = None if data is None else open_for_bundle(data, opened.manifest, labelled=answered is None)
    return verification.verify(opened, dataset, device, in_production, strict, answered, save, pictures)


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
