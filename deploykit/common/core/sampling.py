"""Which frames of a video a network sees."""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from deploykit.common.core.inputs import InputSpec
from deploykit.common.core.schema import Spec


class Sampling(Spec):
    """Which frames of a video are classified. A dense clip is one segment of several frames."""

    segments: PositiveInt = Field(default=8, description="The equal parts that a video is cut into.")
    frames_per_segment: PositiveInt = Field(default=1, description="How many frames each part gives to a clip.")
    stride: PositiveInt = Field(default=1, description="The step between the frames of one part.")
    clips: PositiveInt = Field(default=1, description="How many clips are averaged, spread evenly through the parts.")
    crops: Literal[1, 3] = Field(default=1, description="The centre crop, or also the two ends of the longer side.")

    keyframes: bool = Field(default=False, description="Take the keyframe nearest to each frame, which is far quicker.")

    @model_validator(mode="after")
    def _has_no_dense_keyframes(self) -> Self:
        if self.keyframes and self.frames_per_segment > 1:
            raise ValueError("keyframes lie too far apart for a model that takes neighbouring frames")
        return self

    def over(self, own: "Sampling") -> "Sampling":
        """Returns `own` with the fields that were given here in place of its own.

        A clip's shape is replaced as a whole: if only one of `segments` and `frames_per_segment` is given, the other
        becomes 1.
        """
        given = self.model_dump(exclude_unset=True)
        settings = own.model_dump()
        if "segments" in given or "frames_per_segment" in given:
            settings.update(segments=1, frames_per_segment=1)
        settings.update(given)
        return Sampling(**settings)

    @property
    def frames(self) -> int:
        """The length of a clip."""
        return self.segments * self.frames_per_segment

    @property
    def reach(self) -> int:
        """The distance in frames from the first frame that a segment gives to its last."""
        return (self.frames_per_segment - 1) * self.stride

    @property
    def places(self) -> tuple[float, ...]:
        """Where each crop lies along the longer side, from its start (0) to its end (1)."""
        return (0.5,) if self.crops == 1 else (0, 0.5, 1)

    def indices(self, frame_count: int, random: Callable[[], float] | None = None) -> tuple[int, ...]:
        """Chooses the frames of each clip in turn.

        A video that is too short repeats frames: evenly between segments, and its last one within a segment.
        With `random`, which draws a number from 0 up to 1, there is one clip, which starts anywhere in each segment.
        """
        chosen: list[int] = []
        if random is not None:
            parts = 2**32
            for segment in range(self.segments):
                chosen += self._segment_indices(frame_count, segment, int(random() * parts), parts)
            return tuple(chosen)
        for clip in range(self.clips):
            for segment in range(self.segments):
                # Each clip starts in the middle of its equal share of the segment.
                chosen += self._segment_indices(frame_count, segment, 2 * clip + 1, 2 * self.clips)
        return tuple(chosen)

    def _segment_indices(self, frame_count: int, segment: int, part: int, parts: int) -> list[int]:
        """Returns one segment's frames, starting `part / parts` of the way through the room that they leave in it.

        The fraction is given as two whole numbers, so that no rounding moves a frame.
        """
        last_frame = frame_count - 1
        room = frame_count - self.reach * self.segments
        start = (segment * frame_count * parts + part * room) // (self.segments * parts)
        start = max(0, min(start, last_frame - self.reach))
        return [min(index, last_frame) for index in range(start, start + self.reach + 1, self.stride)]

    def indices_for(self, spec: InputSpec, frame_count: int) -> tuple[int, ...]:
        """Chooses the frames for this network. An image model has no clip to fill, so it gets each frame once."""
        indices = self.indices(frame_count)
        return indices if spec.frames else tuple(sorted(set(indices)))
