"""What a prediction gives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    score: float


@dataclass(frozen=True)
class Result:
    """The best classes for one input, best first. `frames` holds the indices used for a video."""

    input: str
    predictions: tuple[Prediction, ...]
    frames: tuple[int, ...] | None = None
    start: float | None = None
    end: float | None = None
    """In a timeline, the seconds from the video's first frame that this result is for."""
    embedding: tuple[float, ...] | None = None
    """The vector, from a model that gives embeddings. It has no predictions."""
    variant: str | None = None
    """Which network answered, if the bundle has several: `fast` or `full`."""

    def to_dict(self) -> dict[str, object]:
        """The line that `predict --format jsonl` prints for this input."""
        line: dict[str, object] = {"input": self.input}
        if self.start is not None:
            line |= {"start": self.start, "end": self.end}
        if self.embedding is None:
            line["predictions"] = [
                {"index": entry.index, "label": entry.label, "score": entry.score} for entry in self.predictions
            ]
        else:
            line["embedding"] = list(self.embedding)
        if self.frames is not None:
            line["frames"] = list(self.frames)
        if self.variant is not None:
            line["variant"] = self.variant
        return line
