"""The CPU front end. Its decoders and its resizer release the GIL, so threads scale."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np
from PIL import Image

from deploykit.core.filetypes import numbered_frames
from deploykit.core.inputs import Pixels
from deploykit.core.preprocessing import Preprocessing
from deploykit.errors import InputError
from deploykit.host.cancellation import stop_if_cancelled
from deploykit.host.machine import Device
from deploykit.media.frontend import Block, FrontEnd, Loaded
from deploykit.media.image import decode_image, from_array, from_pil, read_photo
from deploykit.media.resize import Picture, fit
from deploykit.media.source import MediaError, Source, blaming, check_limit, frames_folder, open_encoded

if TYPE_CHECKING:
    from deploykit.media.video import Choose, Span

T = TypeVar("T")


class CpuFrontEnd(FrontEnd):
    name = "cpu"
    install = "pip install av"

    @classmethod
    def require(cls, device: Device) -> None:
        """It feeds any device, from host memory."""

    @classmethod
    def like(cls, other: FrontEnd, **sampling: int) -> Self:
        """With the settings of `other`, but for these fields of its sampling."""
        return cls(other.spec, other.preprocessing, other.sampling.model_copy(update=sampling), limits=other.limits)

    def load(self, sources: Sequence[Source]) -> Loaded:
        loaded = Loaded()
        rows: list[Pixels] = []
        owners: list[int] = []
        for position, source in enumerate(sources):
            stop_if_cancelled()
            try:
                images, frames = self.read(source)
            except InputError as error:
                loaded.errors[position] = error
                continue
            rows += images
            owners += [position] * len(images)
            if frames is not None:
                loaded.frames[position] = frames
        if rows:
            loaded.blocks.append(Block(np.stack(rows), owners))
        return loaded

    def read(self, source: Source) -> tuple[list[Pixels], tuple[int, ...] | None]:
        """The rows that an input gives the network and, for a video, the indices of their frames."""
        with blaming(source):
            if (picture := self.still(source, self.preprocessing)) is not None:
                image = fit(picture, self.preprocessing, self.spec)
                return [np.stack([image] * self.spec.frames) if self.spec.frames else image], None
            frames, indices = self.frames(source, self._choose, self._crops, self.preprocessing)
            return self._rows(frames), indices

    def windows(
        self, source: Source, seconds: float
    ) -> Generator[tuple["Span | None", list[Pixels], tuple[int, ...] | None], None, None]:
        """Like `read`, for each stretch of a video. Anything else has no time, and is read whole."""
        with blaming(source):
            if not isinstance(source, np.ndarray | Image.Image) and not frames_folder(source, self.spec):
                with open_encoded(source) as file:
                    is_video = read_photo(file, self.limits) is None
                if is_video:
                    from deploykit.media.video import Video

                    video = Video(source, self.limits, self._crops, self.preprocessing)
                    for span, frames, indices in video.windows(seconds, self._choose):
                        yield span, self._rows(frames), indices
                    return
        yield None, *self.read(source)

    def still(self, source: Source, reduce_for: Preprocessing | None) -> Picture | None:
        """None for a video."""
        alpha = self.preprocessing.alpha
        if isinstance(source, np.ndarray):
            return None if source.ndim == 4 else Picture.of(from_array(source, alpha))
        if isinstance(source, Image.Image):
            check_limit(self.limits, "image_pixels", source.height * source.width)
            return Picture.of(from_pil(source, alpha))
        if frames_folder(source, self.spec):
            return None
        with open_encoded(source) as file:
            data = read_photo(file, self.limits)
        return None if data is None else decode_image(data, self.limits, reduce_for, alpha, source)

    def frames(
        self, source: Source, choose: "Choose", finish: Callable[[Picture], T], reduce_for: Preprocessing | None
    ) -> tuple[list[T], tuple[int, ...]]:
        """The chosen frames and their indices: of a video, an array with time first, or a folder of frames."""
        assert not isinstance(source, Image.Image)
        if isinstance(source, np.ndarray):
            if not len(source):
                raise MediaError("is an array of no frames")
            indices = tuple(choose(len(source)))
            pictures = (Picture.of(from_array(source[index], self.preprocessing.alpha)) for index in indices)
            return [*map(finish, pictures)], indices
        if folder := frames_folder(source, self.spec):
            if not (files := numbered_frames(folder)):
                raise MediaError("is a folder, but not one of numbered frames such as 0001.jpg and 0002.jpg")
            indices = tuple(choose(len(files)))
            return [finish(self._frame(files[index], reduce_for)) for index in indices], indices
        from deploykit.media.video import Video  # PyAV is slow to import

        return Video(source, self.limits, finish, reduce_for).sample(choose)

    def _frame(self, file: Path, reduce_for: Preprocessing | None) -> Picture:
        try:
            with blaming(file):
                picture = self.still(file, reduce_for)
        except InputError as error:
            raise MediaError(f"has the frame {file.name}, which {error.reason}") from error
        if picture is None:
            raise MediaError(f"has the frame {file.name}, which is not a photo")
        return picture

    def _choose(self, frame_count: int) -> tuple[int, ...]:
        return self.sampling.indices_for(self.spec, frame_count)

    def _crops(self, picture: Picture) -> list[Pixels]:
        # Copied, because a crop without a resize is a view that would keep its whole frame alive.
        return [fit(picture, self.preprocessing, self.spec, place).copy() for place in self.sampling.places]

    def _rows(self, frames: list[list[Pixels]]) -> list[Pixels]:
        """For each crop in turn, its clips, or its frames for an image model."""
        images = np.stack([image for crop in zip(*frames, strict=True) for image in crop])
        return list(images.reshape(-1, *self.spec.pixel_shape))
