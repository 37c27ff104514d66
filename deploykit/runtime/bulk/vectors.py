"""Gathers the vectors of a finished job into one `.npy` file."""

import json
from pathlib import Path

import numpy as np

from deploykit.common.host.atomic import replacing
from deploykit.errors import writing


def write_vectors(lines: Path, array: Path, key: str, rows: int, width: int) -> None:
    """Writes what each line holds under `key` as a row of float32. The row of an input that failed is NaN."""
    failed = np.full(width, np.nan)
    with writing(array, "go on with --resume"), lines.open("rb") as source, replacing(array) as target:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(target, header)
        for line in source:
            target.write(np.array(json.loads(line).get(key, failed), "<f4").tobytes())
