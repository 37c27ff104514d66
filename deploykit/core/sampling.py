"""Which frames of a video a network sees."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field, PositiveInt

from deploykit.core.inputs import InputSpec
from deploykit.core.schema import Spec


class Sampling(Spec):
    """Which frames of a video are classified. A dense clip is one segment of several frames."""

    segments: PositiveInt = Field(default=8, description="The equal parts that a video is cut into.")
    frames_per_segment: PositiveInt = Field(default=1, description="How many frames each part gives to a clip.")
    stride: PositiveInt = Field(default=1, description="The step between the frames of one part.")
    clips: PositiveInt = Field(default=1, description="How many clips are averaged, spread evenly through the parts.")
    crops: Literal[1, 3] = Field(default=1, description="The centre crop, or also the two ends of the longer side.")

    def over(self, own: "Sampling") -> "Sampling":
        """`own`, changed by the fields that were given here. A clip's shape is replaced as a whole."""
        given = self.model_dump(exclude_unset=True)
        fresh = {"segments": 1, "frames_per_segment": 1} if {"segments", "frames_per_segment"} & set(given) else {}
        return Sampling(**own.model_dump() | fresh | given)

    @property
    def frames(self) -> int:
        """The length of a clip."""
        return self.segments * self.frames_per_segment

    @property
    def reach(self) -> int:
        """From a segment's first frame to its last."""
        return (self.frames_per_segment - 1) * self.stride

    @property
    def places(self) -> tuple[float, ...]:
        return (0.5,) if self.crops == 1 else (0, 0.5, 1)

    def indices(self, frame_count: int, random: Callable[[], float] | None = None) -> tuple[int, ...]:
        """The frames of each clip in turn. With `random`, of one clip that starts anywhere in each segment.

        A video that is too short repeats frames: evenly between segments, and its last one within a segment.
        """
        parts = 2 * self.clips if random is None else 2**32  # whole numbers, so that no rounding moves a frame
        chosen: list[int] = []
        for clip in range(self.clips if random is None else 1):
            for segment in range(self.segments):
                part = 2 * clip + 1 if random is None else int(random() * parts)
                room = frame_count - self.reach * self.segments
                start = (segment * frame_count * parts + part * room) // (self.segments * parts)
                start = max(0, min(start, frame_count - 1 - self.reach))
                chosen += [min(index, frame_count - 1) for index in range(start, start + self.reach + 1, self.stride)]
        return tuple(chosen)

    def indices_for(self, spec: InputSpec, frame_count: int) -> tuple[int, ...]:
        """An image model has no clip to fill, so it gets each frame once."""
        indices = self.indices(frame_count)
        return indices if spec.frames else tuple(sorted(set(indices)))
