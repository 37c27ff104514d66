"""What a model source is asked, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from torch import nn

from deploykit.core.classes import Classes
from deploykit.core.inputs import ClipAxes
from deploykit.core.outputs import Score
from deploykit.core.sampling import Sampling

Transform = Callable[[Image.Image], Any]
"""From a photo to the normalised CHW tensor that the model takes."""


@dataclass(frozen=True)
class ModelRequest:
    name: str
    pretrained: bool
    num_classes: int | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def keywords(self) -> dict[str, Any]:
        return self.arguments | ({"num_classes": self.num_classes} if self.num_classes else {})


@dataclass(frozen=True)
class SourceModel:
    module: nn.Module
    weights: str | None
    """Where its weights came from, or None while they are random."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What it says of its own input: fields of `Preprocessing`, and `input_size`. Unknown ones are absent."""
    classes: Classes | None = None
    score: Score = "softmax"
    random: frozenset[str] = frozenset()
    """Tensors that its pretrained weights did not cover."""
    saved_names: dict[str, str] = field(default_factory=dict)
    """The keys that its library writes to files in place of the module's own, with the module's for each."""
    transform: Transform | None = None
    """Its library's own evaluation transform, which `settings` should reproduce."""
    clip_axes: ClipAxes | None = None
    """None for an image model."""
    sampling: Sampling = field(default_factory=Sampling)
