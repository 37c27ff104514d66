"""What a prediction gives."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Prediction:
    """One class with its score or, from a detector, one object."""

    index: int
    """The class's position among the bundle's labels."""
    label: str
    score: float
    """A probability. From a segmenter, the fraction of the pixels that have this class."""
    box: tuple[float, float, float, float] | None = None
    """From a detector: x0, y0, x1 and y1, in pixels of the upright source."""
    frame: int | None = None
    """For a box in a video, the index of its frame."""

    def to_dict(self) -> dict[str, object]:
        entry: dict[str, object] = {"index": self.index, "label": self.label, "score": self.score}
        if self.box is not None:
            entry["box"] = list(self.box)
        if self.frame is not None:
            entry["frame"] = self.frame
        return entry


@dataclass(frozen=True)
class Result:
    """The predictions for one input, best first. `frames` holds the indices used for a video."""

    input: str
    """The file's path or name, or a placeholder such as `<array>`."""
    predictions: tuple[Prediction, ...]
    frames: tuple[int, ...] | None = None
    start: float | None = None
    end: float | None = None
    """In a timeline, the seconds from the video's first frame that this result is for."""
    embedding: tuple[float, ...] | None = None
    """The vector, from a model that gives embeddings. It has no predictions."""
    variant: str | None = None
    """Which network answered, if the bundle has several: `fast` or `full`."""
    mask: "NDArray[Any] | None" = field(default=None, compare=False, repr=False)
    """From a segmenter, the class of each pixel of the upright source: (height, width), or (frames, height, width).

    It is uint8, or uint16 with more than 255 classes. Pixels that a crop cut off have the type's largest value.
    """

    def to_dict(self) -> dict[str, object]:
        """The line that `predict --format jsonl` prints for this input. It leaves the mask out."""
        line: dict[str, object] = {"input": self.input}
        if self.start is not None:
            line |= {"start": self.start, "end": self.end}
        if self.embedding is None:
            line["predictions"] = [entry.to_dict() for entry in self.predictions]
        else:
            line["embedding"] = list(self.embedding)
        if self.frames is not None:
            line["frames"] = list(self.frames)
        if self.variant is not None:
            line["variant"] = self.variant
        return line
