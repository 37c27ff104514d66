"""`deploykit.verify`."""

import os
from pathlib import Path

from deploykit.api.data import open_for_bundle
from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets.python_data import Data
from deploykit.runtime.checks import verification
from deploykit.runtime.checks.verification import Verification


def verify(
    bundle: str | os.PathLike[str],
    data: Data | None = None,
    *,
    device: str = "auto",
    strict: bool = False,
    baseline: str | os.PathLike[str] | None = None,
) -> Verification:
    """Checks a bundle on this machine, stage by stage. A check that fails is reported in the result, and not raised.

    Args:
        bundle: The folder that `export` wrote.
        data: Your own inputs, on which the accuracy gate runs. Without them, the result has the export's accuracy.
        device: `cpu`, `cuda`, `cuda:N` or `auto`.
        strict: Pass only if the accuracy gate's verdict is `passed`, and not if it is undecided or not measured.
        baseline: The bundle in production, whose metrics must also be kept.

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
    opened = Bundle.open(bundle)
    dataset = None if data is None else open_for_bundle(data, opened.manifest)
    return verification.verify(opened, dataset, device, None if baseline is None else Path(baseline), strict)
