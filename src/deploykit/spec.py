"""Plain validated data that travels in a bundle: what a network takes, and how media becomes that."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, model_validator

Pixels: TypeAlias = NDArray[np.uint8]
Logits: TypeAlias = NDArray[np.float32]

Alpha = Literal["white", "black", "drop"]
ClipAxes = Literal["cthw", "tchw"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box"]
Layout = Literal["uint8_nhwc", "float_nchw"]
Precision = Literal["float32", "float16", "int8"]
Quant = Literal["none", "fp16", "ptq", "pact"]
Score = Literal["softmax", "sigmoid", "none"]
Target = Literal["cpu", "gpu"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Level = Annotated[int, Field(ge=0, le=255)]

INPUT_NAME = "pixels"
OUTPUT_NAME = "logits"


class Spec(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class InputSpec(Spec):
    """The one input of a bundle's graphs. Its first axis is the batch, and is dynamic."""

    height: PositiveInt
    width: PositiveInt
    channels: Literal[1, 3] = 3
    frames: PositiveInt | None = None
    """For a model that sees motion, the length of its clips."""
    layout: Layout = "uint8_nhwc"
    max_batch: PositiveInt = 32

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        return (self.height, self.width, self.channels)

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        """The shape of one image or clip as a front end delivers it."""
        return (self.frames, *self.frame_shape) if self.frames else self.frame_shape

    @property
    def normalised_shape(self) -> tuple[int, ...]:
        return (self.channels, *self.pixel_shape[:-1])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image or clip as the graphs take it."""
        return self.pixel_shape if self.layout == "uint8_nhwc" else self.normalised_shape

    @property
    def dtype(self) -> str:
        return "uint8" if self.layout == "uint8_nhwc" else "float32"


class Window(NamedTuple):
    """An image's size after the resize, and where the crop starts in it. A negative start lies in the border."""

    height: int
    width: int
    top: int
    left: int


class Preprocessing(Spec):
    """Resize, centre crop to the input size, then `(pixels / 255 - mean) / std`."""

    resize: tuple[PositiveInt, PositiveInt]
    """Height and width: the least that the image must cover or, without `keep_ratio`, its exact new size."""
    keep_ratio: bool = True
    interpolation: Interpolation
    antialias: bool = True
    # Libraries round differently, and half a pixel of shift changes answers. The defaults are torchvision's.
    size_rounding: Literal["floor", "nearest"] = "floor"
    offset_rounding: Literal["floor", "nearest"] = "nearest"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    """The order that the network was trained on, which is also the order of `mean` and `std`."""
    mean: tuple[FiniteFloat, ...]
    std: tuple[Positive, ...]
    alpha: Alpha = "white"
    """What shows behind transparent parts. `drop` shows the colours stored there, as Pillow's `convert` does."""
    border: tuple[Level, ...] | None = None
    """An RGB colour. With one, the image fits inside `resize` and does not cover it, and the rest has this colour."""

    @model_validator(mode="after")
    def _same_length(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError(f"mean has {len(self.mean)} values and std has {len(self.std)}")
        return self

    def window(self, height: int, width: int, spec: InputSpec, place: float = 0.5) -> Window:
        """The geometry for an upright image of this size. Every front end takes it from here.

        `place` moves the crop from the start (0) to the end (1) of the side that has more to spare.
        """
        new_height, new_width = self.resize
        if self.keep_ratio:
            to_size = int if self.size_rounding == "floor" else round
            is_wider = new_height * width >= new_width * height
            if is_wider == (self.border is None):
                new_width = max(1, to_size(new_height * width / height))
            else:
                new_height = max(1, to_size(new_width * height / width))
        spare_rows, spare_columns = new_height - spec.height, new_width - spec.width
        down, across = (place, 0.5) if spare_rows > spare_columns else (0.5, place)
        return Window(new_height, new_width, self._offset(spare_rows, down), self._offset(spare_columns, across))

    def _offset(self, spare: int, place: float) -> int:
        if spare < 0:
            return -(-spare // 2)  # the odd pixel of a border goes to its far side
        return int(spare * place) if self.offset_rounding == "floor" else round(spare * place)

    def normalise(self, pixels: Pixels) -> NDArray[np.float32]:
        """RGB uint8 pixels as the float batch that the bare network takes, with the channels second."""
        ordered = pixels[..., ::-1] if self.channel_order == "bgr" else pixels
        scaled = (ordered / np.float32(255) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return np.ascontiguousarray(np.moveaxis(scaled, -1, 1), dtype=np.float32)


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


class Classes(Spec):
    """The label of each output, and other names (WordNet ids, synonyms) by which data may refer to it."""

    labels: tuple[str, ...] = Field(min_length=1)
    aliases: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def numbered(cls, count: int) -> Self:
        return cls(labels=tuple(str(index) for index in range(count)))

    @property
    def named(self) -> bool:
        return self.labels != self.numbered(len(self.labels)).labels
