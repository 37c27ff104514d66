"""Probes: inputs, with what each stage must make of them. Replaying them shows whether an engine is right."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.common.bundle.graphs import FULL, GraphKind
from deploykit.common.bundle.reader import Bundle
from deploykit.common.core.inputs import Pixels
from deploykit.common.core.outputs import LOGITS, Outputs
from deploykit.common.core.precision import TARGETS, Target


@dataclass(frozen=True)
class Probes:
    """A bundle stores synthetic ones for each variant. An export also makes them of real files, and keeps those."""

    pixels: Pixels
    eager: Outputs
    """What the PyTorch model returns for `pixels`, in float."""
    simulated: dict[Target, Outputs] = field(default_factory=dict)
    """What the simulation of each integer grid returns for them. Empty unless the bundle is int8."""
    files: Sequence[bytes] = ()
    transformed: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    """What the training transform makes of each file, as RGB from 0 to 255."""

    def expected_of(self, kind: GraphKind) -> Outputs:
        """Returns what a graph of this kind should return for `pixels`."""
        return self.eager if kind.grid is None else self.simulated[kind.grid]

    @classmethod
    def of(cls, bundle: Bundle, variant: str | None = None) -> Self:
        """Reads the stored probes of a variant, which is the cascade's last by default."""
        manifest, variant = bundle.manifest, variant or bundle.manifest.last_variant
        names = [output.name for output in manifest.variant(variant).outputs or manifest.outputs]
        with np.load(bundle.file(probes_file(variant))) as archive:

            def outputs_of(stage: str) -> Outputs:
                return {name: archive[_key(stage, name)] for name in names}

            transformed = archive["transformed"].astype(np.float32)
            return cls(
                pixels=archive["pixels"],
                eager=outputs_of("float"),
                simulated={target: outputs_of(target) for target in TARGETS if _key(target, names[0]) in archive},
                files=[archive[f"file{number}"].tobytes() for number in range(len(transformed))],
                transformed=transformed,
            )

    def write(self, path: Path) -> None:
        arrays: dict[str, NDArray[Any]] = {"pixels": self.pixels, "transformed": self.transformed.astype(np.float16)}
        for stage, outputs in [("float", self.eager), *self.simulated.items()]:
            arrays |= {_key(stage, name): values for name, values in outputs.items()}
        for number, data in enumerate(self.files):
            arrays[f"file{number}"] = np.frombuffer(data, np.uint8)
        np.savez_compressed(path, allow_pickle=False, **arrays)


def probes_file(variant: str) -> str:
    return "probes.npz" if variant == FULL else f"probes.{variant}.npz"


def _key(stage: str, output: str) -> str:
    """Names an array of the archive. Logits have the stage's bare name, as in format 1."""
    return stage if output == LOGITS else f"{stage}.{output}"
