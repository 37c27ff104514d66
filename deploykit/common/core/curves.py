"""How a training run went, as its checkpoints store it and the report draws it."""

from typing import TypeAlias

Curves: TypeAlias = dict[str, list[tuple[int, float]]]
"""For each quantity, such as the training loss, its value at some of the steps."""
