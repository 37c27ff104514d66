"""The verdict on an engine that replays probes."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self, get_args

import numpy as np

from deploykit.bundle.manifest import GraphName
from deploykit.bundle.measurements import Check, StageKind, Verdict
from deploykit.bundle.probes import Probes
from deploykit.core.inputs import Pixels
from deploykit.core.outputs import Logits
from deploykit.core.precision import Precision
from deploykit.errors import first_line
from deploykit.host.machine import Device

FLOAT32_LIMIT = {"cpu": 2e-3, "cuda": 2e-2}  # GPUs may compute float32 convolutions with a 10-bit mantissa
_FLOAT16_LIMIT = 5e-2
_MEANINGS = {
    "float32": "the graph does not compute what the model does; look for randomness, or a branch that tracing fixed",
    "float16": "its values may overflow float16, so use --quant none",
    "int8": "the engine does not compute what was simulated, so use another runtime or --quant none",
}
_IN_BATCHES = "an input's answer changes with its batch; look for a fixed batch size, or a step across the batch"


class Stage(NamedTuple):
    """A row of the stage table, before its verdict."""

    kind: StageKind
    name: str

    @classmethod
    def of_engine(cls, graph: GraphName, precision: Precision, engine: str, on_files: bool = False) -> Self:
        """On a user's files there is no eager model or simulation, and ONNX Runtime gives the reference."""
        is_int8, tested = precision == "int8", f"{graph} graph ({precision}) on {engine}"
        name = f"{'simulation' if is_int8 else 'eager model'} -> {tested}"
        if on_files:
            name = f"{graph if is_int8 else 'float'} graph on onnxruntime -> {tested}, on your files"
        return cls("int8 engine" if is_int8 else "float engine", name)

    def judged(self, verdict: Verdict, note: str = "", **measured: float | None) -> Check:
        return Check(kind=self.kind, stage=self.name, verdict=verdict, note=note, **measured)


def in_order(checks: Iterable[Check]) -> list[Check]:
    """So that the earliest fault is the first row."""
    return sorted(checks, key=lambda check: get_args(StageKind).index(check.kind))


def relative_error(actual: Logits, expected: Logits) -> float:
    """The size of the difference, as a share of how far the expected logits spread over the classes."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    wide = expected.astype(np.float64)
    # The floor is for one output, or for outputs that barely differ.
    spread = max(np.linalg.norm(wide - wide.mean(axis=1, keepdims=True)), 0.1 * np.linalg.norm(wide), 1e-12)
    return float(np.linalg.norm(actual - wide) / spread)


def agreement(actual: Sequence[Logits], expected: Sequence[Logits]) -> float:
    return float(np.mean(np.concatenate(actual).argmax(axis=1) == np.concatenate(expected).argmax(axis=1)))


def replay(
    sets: Sequence[Probes],
    graph: GraphName,
    precision: Precision,
    device: Device,
    run: Callable[[Pixels], Logits],
    stage: Stage,
) -> Check:
    """Runs each set as a batch of 1 and a batch of the rest, where 2 was traced. The worst set gives the verdict."""
    expected = [probes.logits[graph if precision == "int8" else "float"] for probes in sets]
    try:
        actual = [np.concatenate([run(part) for part in np.split(probes.pixels, [1])]) for probes in sets]
    except Exception as error:  # each library has its own exception types
        return stage.judged("fail", f"the graph does not run ({first_line(error)})")
    measured = []
    for probes, ours, theirs in zip(sets, actual, expected, strict=True):
        limit = FLOAT32_LIMIT[device.kind] if precision == "float32" else _FLOAT16_LIMIT
        if precision == "int8":
            # One rounding that falls the other way spreads, until the two differ like two draws of the same noise.
            # Few logits measure that noise poorly, so both targets' count and the margin widens.
            noise = max(relative_error(probes.logits[target], probes.logits["float"]) for target in ("cpu", "gpu"))
            limit = max((2 + 2 / np.sqrt(theirs.size)) * noise, limit)
        measured.append((relative_error(ours, theirs), limit, relative_error(ours[:1], theirs[:1])))
    distance, limit, alone = max(measured, key=lambda entry: entry[0] / entry[1])
    if not np.isfinite(distance):
        return stage.judged("fail", f"its output is not finite, or of another shape; {_MEANINGS[precision]}")
    passed = distance <= limit
    note = "" if passed else _IN_BATCHES if alone <= limit and precision == "float32" else _MEANINGS[precision]
    share = agreement(actual, expected)
    return stage.judged("pass" if passed else "fail", note, error=distance, limit=limit, top1_agreement=share)


def failure(check: Check) -> str:
    measured = "" if check.error is None else f"the error is {check.error:.3g} and the limit {check.limit:.3g}; "
    return f"Parity failed at '{check.stage}': {measured}{check.note}."
