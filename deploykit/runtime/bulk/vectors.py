"""Gathers the embeddings of a finished job into one `.npy` file."""

import json
from pathlib import Path

import numpy as np

from deploykit.common.host.atomic import replacing
from deploykit.errors import writing


def lines_beside(array: Path) -> Path:
    """The job's own results, from which it can be resumed. They name the input of each row, and hold any error."""
    return Path(f"{array}.jsonl")


def write_vectors(lines: Path, array: Path, rows: int, width: int) -> None:
    """Writes float32, one row for each line. The row of an input that failed is NaN."""
    failed = np.full(width, np.nan)
    with writing(array, "go on with --resume"), lines.open("rb") as source, replacing(array) as target:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(target, header)
        for line in source:
            target.write(np.array(json.loads(line).get("embedding", failed), "<f4").tobytes())
