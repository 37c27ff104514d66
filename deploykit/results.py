"""What a prediction gives."""

from dataclasses import asdict, dataclass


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

    def to_dict(self) -> dict[str, object]:
        """The line that `predict --format jsonl` prints for this input."""
        frames = {} if self.frames is None else {"frames": list(self.frames)}
        span = {} if self.start is None else {"start": self.start, "end": self.end}
        return {"input": self.input, **span, "predictions": [asdict(entry) for entry in self.predictions], **frames}
