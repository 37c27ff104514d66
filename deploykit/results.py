"""What a prediction gives."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from supervision import Detections


@dataclass(frozen=True)
class Prediction:
    """One class with its score or, from a detector, one object. A field that does not apply is None."""

    index: int
    """The class's position in `labels`."""
    label: str
    """The class's name."""
    score: float
    """The class's probability, unless the bundle has `score: none`. From a segmenter, its fraction of the pixels."""
    box: tuple[float, float, float, float] | None = None
    """From a detector, the corners x0, y0, x1 and y1, in pixels of the upright source."""
    frame: int | None = None
    """For a box in a video, the index of its frame."""
    track: int | None = None
    """With tracking, a number from 1 up that an object keeps from frame to frame."""

    def to_dict(self) -> dict[str, object]:
        """Returns its entry in JSON output."""
        entry: dict[str, object] = {"index": self.index, "label": self.label, "score": self.score}
        if self.box is not None:
            entry["box"] = list(self.box)
        if self.frame is not None:
            entry["frame"] = self.frame
        if self.track is not None:
            entry["track"] = self.track
        return entry


@dataclass(frozen=True)
class Result:
    """The answer for one photo, video, window or frame. A field that does not apply is None."""

    input: str
    """The file's path or name, or a placeholder such as `<array>`."""
    predictions: tuple[Prediction, ...]
    """The classes or the objects, with the highest score first. Embeddings and regressors have none."""
    frames: tuple[int, ...] | None = None
    """For a video, the indices of the frames that the network saw."""
    start: float | None = None
    """Where a window or a frame starts, in seconds from the video's first frame."""
    end: float | None = None
    """Where a window ends."""
    embedding: tuple[float, ...] | None = None
    """An embedding model's vector."""
    variant: str | None = None
    """Which network of a cascade answered: `fast` or `full`."""
    mask: "NDArray[Any] | None" = field(default=None, compare=False, repr=False)
    """From a segmenter, the class of each pixel of the upright source: (height, width), or (frames, height, width).

    It is uint8, or uint16 with more than 255 classes. Pixels that a crop cut off have the type's largest value.
    If the frames differ in size, it is an array of objects.
    """
    extras: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """A task's further values, by name."""
    values: "tuple[float, ...] | NDArray[Any] | None" = None
    """A regressor's numbers. A map, such as depth, is a float32 array; a video's has the frame as a first axis."""
    reused: bool = False
    """Whether this frame was skipped as still, and has the answer of an earlier one."""

    @property
    def is_frame(self) -> bool:
        """Whether it answers one frame of `predict_frames`."""
        return self.start is not None and self.end is None

    def to_supervision(self) -> "Detections":
        """Returns a detector's boxes as `supervision.Detections`."""
        import numpy as np
        import supervision

        boxes = [each for each in self.predictions if each.box]
        tracks = [each.track for each in boxes]
        return supervision.Detections(
            xyxy=np.array([each.box for each in boxes], np.float32).reshape(-1, 4),
            confidence=np.array([each.score for each in boxes], np.float32),
            class_id=np.array([each.index for each in boxes], int),
            tracker_id=None if None in tracks else np.array(tracks, int),
            data={"class_name": np.array([each.label for each in boxes], str)},
        )

    def to_dict(self) -> dict[str, object]:
        """Returns the line that `predict --format jsonl` prints. It has a map, but no mask and no array of `extras`."""
        line: dict[str, object] = {"input": self.input}
        if self.start is not None:
            line["start"] = self.start
        if self.end is not None:
            line["end"] = self.end
        if isinstance(self.values, tuple):
            line["values"] = list(self.values)
        elif self.values is not None:
            line |= {"shape": list(self.values.shape), "npy": _npy_in_base64(self.values)}
        elif self.embedding is None:
            line["predictions"] = [entry.to_dict() for entry in self.predictions]
        else:
            line["embedding"] = list(self.embedding)
        if self.extras:
            line |= {name: value for name, value in self.extras.items() if not hasattr(value, "shape")}
        if self.frames is not None:
            line["frames"] = list(self.frames)
        if self.reused:
            line["reused"] = True
        if self.variant is not None:
            line["variant"] = self.variant
        return line


def _npy_in_base64(array: "NDArray[Any]") -> str:
    """Encodes a map. As JSON's numbers, it would be four times as long and far slower to write."""
    import numpy as np  # slow to import, and `--help` imports this module

    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()
