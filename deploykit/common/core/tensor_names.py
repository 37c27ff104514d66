"""What the server's models and tensors are called, alike in `deploykit serve` and in a Triton repository."""

import re

from deploykit.errors import UsageError

ENCODED_NAME = "encoded"
SCORES_NAME = "scores"
DECISIONS_NAME = "decisions"
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def network_name(name: str) -> str:
    """Returns the name of the model that takes ready pixels. The model called `name` takes files."""
    if not MODEL_NAME.fullmatch(name):
        raise UsageError(
            f"--name {name!r} must be letters, digits, '_', '.' and '-', and start with a letter or digit."
        )
    return f"{name}_network"
