"""Inputs with what each stage must make of them, and the verdict on an engine that replays them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.manifest import PROBES_FILE, Check, GraphName
from deploykit.bundle.reader import Bundle
from deploykit.errors import first_line
from deploykit.machine import Device
from deploykit.spec import Logits, Pixels, Precision

_FLOAT32_LIMIT = {"cpu": 2e-3, "cuda": 2e-2}  # GPUs may compute float32 convolutions with a 10-bit mantissa
_FLOAT16_LIMIT = 5e-2
_MEANINGS = {
    "float32": "the graph does not compute what the model does; look for randomness, or a branch that tracing fixed",
    "float16": "its values may overflow float16, so use --quant none",
    "int8": "the engine does not compute what was simulated, so use another runtime or --quant none",
}
_IN_BATCHES = "an input's answer changes with its batch; look for a fixed batch size, or a step across the batch"


@dataclass(frozen=True)
class Probes:
    """A bundle stores synthetic ones. An export also makes them of real files, and keeps those to itself."""

    pixels: Pixels
    logits: dict[str, Logits]
    """For `pixels`: of the eager model (`float`), and of each target's simulation (`cpu`, `gpu`)."""
    files: Sequence[bytes] = ()
    transformed: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    """What the training transform makes of each file, as RGB from 0 to 255."""

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        with np.load(bundle.file(PROBES_FILE)) as archive:
            transformed = archive["transformed"].astype(np.float32)
            files = [archive[f"file{number}"].tobytes() for number in range(len(transformed))]
            return cls(
                archive["pixels"],
                {key: archive[key] for key in ("float", "cpu", "gpu") if key in archive},
                files,
                transformed,
            )

    def write(self, folder: Path) -> None:
        files = {f"file{number}": np.frombuffer(data, np.uint8) for number, data in enumerate(self.files)}
        arrays: dict[str, NDArray[Any]] = {
            "pixels": self.pixels,
            "transformed": self.transformed.astype(np.float16),
            **self.logits,
            **files,
        }
        np.savez_compressed(folder / PROBES_FILE, allow_pickle=False, **arrays)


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
    stage: str,
) -> Check:
    """Runs each set as a batch of 1 and a batch of the rest, where 2 was traced. The worst set gives the verdict."""
    expected = [probes.logits[graph if precision == "int8" else "float"] for probes in sets]
    try:
        actual = [np.concatenate([run(part) for part in np.split(probes.pixels, [1])]) for probes in sets]
    except Exception as error:  # each library has its own exception types
        return Check(stage=stage, verdict="fail", note=f"the graph does not run ({first_line(error)})")
    measured = []
    for probes, ours, theirs in zip(sets, actual, expected, strict=True):
        limit = _FLOAT32_LIMIT[device.kind] if precision == "float32" else _FLOAT16_LIMIT
        if precision == "int8":
            # One rounding that falls the other way spreads, until the two differ like two draws of the same noise.
            # Few logits measure that noise poorly, so both targets' count and the margin widens.
            noise = max(relative_error(probes.logits[target], probes.logits["float"]) for target in ("cpu", "gpu"))
            limit = max((2 + 2 / np.sqrt(theirs.size)) * noise, limit)
        measured.append((relative_error(ours, theirs), limit, relative_error(ours[:1], theirs[:1])))
    distance, limit, alone = max(measured, key=lambda entry: entry[0] / entry[1])
    if not np.isfinite(distance):
        return Check(
            stage=stage, verdict="fail", note=f"its output is not finite, or of another shape; {_MEANINGS[precision]}"
        )
    passed = distance <= limit
    note = "" if passed else _IN_BATCHES if alone <= limit and precision == "float32" else _MEANINGS[precision]
    share = agreement(actual, expected)
    return Check(
        stage=stage, verdict="pass" if passed else "fail", error=distance, limit=limit, top1_agreement=share, note=note
    )


def stage_name(graph: GraphName, precision: Precision, engine: str) -> str:
    return f"{'simulation' if precision == 'int8' else 'eager model'} -> {graph} graph ({precision}) on {engine}"


def failure(check: Check) -> str:
    measured = "" if check.error is None else f"the error is {check.error:.3g} and the limit {check.limit:.3g}; "
    return f"Parity failed at '{check.stage}': {measured}{check.note}."
