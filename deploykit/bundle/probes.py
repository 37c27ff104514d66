"""Inputs, with what each stage must make of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deploykit.bundle.manifest import PROBES_FILE
from deploykit.bundle.reader import Bundle
from deploykit.core.inputs import Pixels
from deploykit.core.outputs import Logits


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
