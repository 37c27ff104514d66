"""Knows the files that hold a finished graph, which people take for a model or a checkpoint."""

import re
from pathlib import Path

from deploykit.compiler.checkpoints.archives import names_in_zip


def kind_of_graph(path: Path) -> str | None:
    """Returns what to call the file in a message, or None if it holds no graph."""
    with path.open("rb") as file:
        header = file.read(16)
    # An ONNX file starts with the number of its format, and then its producer or its graph.
    if re.match(rb"\x08[\x01-\x20][\x12\x1a\x3a]", header):
        return "an ONNX graph"
    names = names_in_zip(path) or set()
    if "archive_format" in names:
        return "a program of torch.export"
    if "constants.pkl" in names:
        return "a TorchScript program"
    return None
