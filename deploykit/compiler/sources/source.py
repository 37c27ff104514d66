"""What a model source is asked, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from torch import nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from deploykit.common.core.classes import Classes
from deploykit.common.core.inputs import ClipAxes
from deploykit.common.core.outputs import Background, BoxFormat, Score
from deploykit.common.core.sampling import Sampling
from deploykit.compiler.checkpoints.reading import Checkpoint
from deploykit.compiler.objectives.detection import DetectorLoss
from deploykit.compiler.sources.originals import Original

Transform = Callable[[Image.Image], Any]
"""From a photo to the normalised CHW tensor that the model takes."""

PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}
"""Our name for each number by which a library's transform may name a filter of Pillow."""


@dataclass(frozen=True)
class ModelRequest:
    """Names a model to build, and says how to build it."""

    name: str
    pretrained: bool
    num_classes: int | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    headless: bool | None = None
    """Whether to leave the classifier out, so that the model gives its features. None leaves it to the source."""
    allow_pickle: bool = False
    input_shape: tuple[int, int, int] | None = None
    """The channels, height and width that the user gave, for a file that does not store them."""

    @property
    def keywords(self) -> dict[str, Any]:
        """A new dictionary of `arguments`, with `num_classes` if that is set."""
        keywords = dict(self.arguments)
        if self.num_classes:
            keywords["num_classes"] = self.num_classes
        return keywords


@dataclass(frozen=True)
class KnownDetector:
    """How a library's detector is read. Its boxes are fractions of the input."""

    box_format: BoxFormat
    score: Score
    background: Background
    nms: float | None = None
    loss: DetectorLoss | None = None
    may_skip_class_0: bool = False
    """Whether its classes are usually numbered from 1, so that labels may come without a name for class 0."""


@dataclass(frozen=True)
class SourceModel:
    """A module, with what its source knows about it."""

    module: nn.Module
    weights: str | None
    """Where its weights came from, or None while they are random."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What it says of its own input: fields of `Preprocessing`, and `input_size`. Unknown ones are absent."""
    classes: Classes | None = None
    score: Score = "softmax"
    threshold: float | None = None
    """The least score that its library shows."""
    licence: str | None = None
    box_format: BoxFormat | None = None
    """Set where its first output is known to hold both scores and boxes, in this form."""
    random: frozenset[str] = frozenset()
    """Tensors that its pretrained weights did not cover."""
    saved_names: dict[str, str] = field(default_factory=dict)
    """The keys that its library writes to files in place of the module's own, with the module's for each."""
    transform: Transform | None = None
    """Its library's own evaluation transform, which `settings` should reproduce."""
    clip_axes: ClipAxes | None = None
    """The order of a clip's axes, or None for an image model."""
    sampling: Sampling = field(default_factory=Sampling)
    is_headless: bool = False
    """Whether its source knows that it gives features and not classes."""
    detector: KnownDetector | None = None
    original: Original | None = None
    """The model as it was given, if `module` is an adapter or its library has post-processing of its own."""
    inner_transform: GeneralizedRCNNTransform | None = None
    """What the original does to its input, and `module` does not."""
    take_form_of: Callable[[Checkpoint], None] | None = None
    """For a name that stands for several architectures: changes `module` to the one that a checkpoint holds."""
