"""What every front end delivers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from deploykit.common.core.geometry import Framing, ImageSize
from deploykit.common.core.inputs import DevicePixels, InputSpec, Pixels
from deploykit.common.core.limits import Limits
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.common.core.sampling import Sampling
from deploykit.common.host.machine import CPU, Device
from deploykit.errors import InputError
from deploykit.runtime.media.source import Read, Source


@dataclass(frozen=True)
class Block:
    """Ready pixels for one call of a runtime."""

    pixels: Pixels | DevicePixels
    owners: Sequence[int]
    """For each row, the position of the input that it came from. A video may own several rows."""

    def brightness(self) -> list[float]:
        """Returns each row's mean level, from a grid of about 8 by 8 pixels. Pixels on a GPU are left there."""
        if not isinstance(self.pixels, np.ndarray):
            return [np.nan] * len(self.owners)
        down, across = (max(1, side // 8) for side in self.pixels.shape[-3:-1])
        grid = self.pixels[..., down // 2 :: down, across // 2 :: across, :]
        return list(map(float, grid.reshape(len(grid), -1).mean(axis=1)))


@dataclass
class Loaded:
    """What a front end made of some inputs. Each input's position is either in `errors` or owns rows in `blocks`."""

    blocks: list[Block] = field(default_factory=list)
    errors: dict[int, InputError] = field(default_factory=dict)
    frames: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For the position of each video, the indices of the frames that were taken from it."""
    sizes: dict[int, Sequence[ImageSize]] = field(default_factory=dict)
    """For the position of each input, the upright size of the photo or of each frame."""

    @classmethod
    def of(cls, outcomes: Iterable[Read | InputError]) -> Self:
        return cls().add(enumerate(outcomes))

    def add(self, outcomes: Iterable[tuple[int, Read | InputError]]) -> Self:
        """Gathers inputs that were read one by one, each with its position, into one block."""
        rows: list[Pixels] = []
        owners: list[int] = []
        for position, outcome in outcomes:
            if isinstance(outcome, InputError):
                self.errors[position] = outcome
                continue
            images, frames, self.sizes[position] = outcome
            rows += images
            owners += [position] * len(images)
            if frames is not None:
                self.frames[position] = frames
        if rows:
            self.blocks.append(Block(np.stack(rows), owners))
        return self


@dataclass(eq=False)
class FrontEnd(ABC):
    """Turns photos and videos into pixels at the network's input size."""

    name: ClassVar[str]
    spec: InputSpec
    preprocessing: Preprocessing
    sampling: Sampling
    device: Device = CPU
    limits: Limits = field(default_factory=Limits)
    batch_size: int = field(default=1, init=False)
    """The least number of inputs that this front end wants in each call of `load`."""
    on_sampling: Callable[[int, int], None] | None = field(default=None, init=False)
    """Is told how many frames are taken from a video, and how many it has."""

    def choose(self, frame_count: int) -> tuple[int, ...]:
        """Returns the indices that are sampled of so many frames."""
        indices = self.sampling.indices_for(self.spec, frame_count)
        if self.on_sampling:
            self.on_sampling(len(indices), frame_count)
        return indices

    def framings(self, sizes: Iterable[ImageSize]) -> list[Framing]:
        """Returns where sources of these sizes lie in each row of pixels that this front end makes of them."""
        return [framing for size in sizes for framing in Framing.all_of(size, self.spec, self.preprocessing)]

    @abstractmethod
    def load(self, sources: Sequence[Source]) -> Loaded:
        """Decodes, resizes and crops. Safe to call from several threads; a bad input costs only itself."""
