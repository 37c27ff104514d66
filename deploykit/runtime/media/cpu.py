"""The CPU front end. Its decoders and its resizer release the GIL, so threads scale."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self, TypeVar

import numpy as np
from PIL import Image

from deploykit.common.core.filetypes import numbered_frames
from deploykit.common.core.geometry import ImageSize
from deploykit.common.core.inputs import Pixels
from deploykit.common.core.preprocessing import Preprocessing
from deploykit.errors import InputError
from deploykit.runtime.media.frontend import FrontEnd, Loaded
from deploykit.runtime.media.image import content_of_photo, decode_image, from_array, from_pil
from deploykit.runtime.media.resize import Picture, cut, fit
from deploykit.runtime.media.source import MediaError, Read, Source, blaming, check_limit, frames_folder, outcome_of

if TYPE_CHECKING:
    from deploykit.runtime.media.video import Choose
    from deploykit.runtime.media.windows import Span

T = TypeVar("T")


class _Cropped(NamedTuple):
    """What is kept of one frame of a video."""

    crops: list[Pixels]
    size: ImageSize


class CpuFrontEnd(FrontEnd):
    name = "cpu"

    @classmethod
    def like(cls, other: FrontEnd, **sampling: int) -> Self:
        """Makes a CPU front end with the settings of `other`, except for the given fields of its sampling."""
        return cls(other.spec, other.preprocessing, other.sampling.model_copy(update=sampling), limits=other.limits)

    def load(self, sources: Sequence[Source]) -> Loaded:
        return Loaded.of(map(self.read_or_error, sources))

    def read_or_error(self, source: Source) -> Read | InputError:
        return outcome_of(source, lambda: self.read(source))

    def read(self, source: Source) -> Read:
        """Decodes, resizes and crops one input. Raises InputError if it cannot be read."""
        return read_for_each([self], source)[0]

    def windows(self, source: Source, seconds: float) -> Generator[tuple["Span | None", Read], None, None]:
        """Yields the span of each window of a video, and what `read` would give for that window.

        Any other input has no time, so it is read whole and its span is None.
        """
        with blaming(source):
            if not isinstance(source, np.ndarray | Image.Image | Picture) and self.is_video_file(source):
                from deploykit.runtime.media.video import Video  # PyAV is slow to import

                video = Video(source, self.limits, self._crops, self.preprocessing, self.sampling.keyframes)
                for span, sampled, chosen in video.windows(seconds, self.choose):
                    yield span, self._of_frames(sampled, chosen)
                return
        yield None, self.read(source)

    def live_windows(self, stream: BinaryIO, seconds: float) -> Generator[tuple["Span | None", Read], None, None]:
        """Yields what `windows` does, for a video that cannot seek."""
        from deploykit.runtime.media.live import live_windows

        with blaming(stream):
            windows = live_windows(stream, seconds, self.choose, self._crops, self.preprocessing, self.limits)
            for span, sampled, chosen in windows:
                yield span, self._of_frames(sampled, chosen)

    def is_video_file(self, source: Source) -> bool:
        return not frames_folder(source, self.spec) and content_of_photo(source, self.limits) is None

    def still(self, source: Source, reduce_for: Preprocessing | None) -> Picture | None:
        """Decodes a photo, or returns None for a video. With `reduce_for`, a large JPEG may be decoded smaller."""
        alpha = self.preprocessing.alpha
        if isinstance(source, Picture):
            return source
        if isinstance(source, np.ndarray):
            if source.ndim == 4:
                return None
            return Picture.of(from_array(source, alpha))
        if isinstance(source, Image.Image):
            check_limit(self.limits, "image_pixels", source.height * source.width)
            return Picture.of(from_pil(source, alpha))
        if frames_folder(source, self.spec) or (data := content_of_photo(source, self.limits)) is None:
            return None
        return decode_image(data, self.limits, reduce_for, alpha, source)

    def frames(
        self, source: Source, choose: "Choose", finish: Callable[[Picture], T], reduce_for: Preprocessing | None
    ) -> tuple[list[T], tuple[int, ...]]:
        """Decodes the frames that `choose` picks of a video, an array with time first, or a folder of frames.

        Returns what `finish` makes of each, and their indices. With `reduce_for`, large ones may be decoded smaller.
        """
        assert not isinstance(source, Image.Image | Picture)
        if isinstance(source, np.ndarray):
            if not len(source):
                raise MediaError("is an array of no frames")
            indices = tuple(choose(len(source)))
            pictures = (Picture.of(from_array(source[index], self.preprocessing.alpha)) for index in indices)
            return [finish(picture) for picture in pictures], indices
        if folder := frames_folder(source, self.spec):
            files = numbered_frames(folder)
            if not files:
                raise MediaError("is a folder, but not one of numbered frames such as 0001.jpg and 0002.jpg")
            indices = tuple(choose(len(files)))
            return [finish(self._frame(files[index], reduce_for)) for index in indices], indices
        from deploykit.runtime.media.video import Video  # PyAV is slow to import

        return Video(source, self.limits, finish, reduce_for, self.sampling.keyframes).sample(choose)

    def _frame(self, file: Path, reduce_for: Preprocessing | None) -> Picture:
        picture = outcome_of(file, lambda: self.still(file, reduce_for))
        if isinstance(picture, InputError):
            raise MediaError(f"has the frame {file.name}, which {picture.reason}")
        if picture is None:
            raise MediaError(f"has the frame {file.name}, which is not a photo")
        return picture

    def of_still(self, picture: Picture) -> Read:
        """Resizes and crops a photo. For a model that takes clips, it becomes a clip in which nothing moves."""
        if self.preprocessing.tiling:
            return Read(cut(picture, self.preprocessing, self.spec), None, [picture.size])
        image = fit(picture, self.preprocessing, self.spec)
        row = np.stack([image] * self.spec.frames) if self.spec.frames else image
        return Read([row], None, [picture.size])

    def _crops(self, picture: Picture) -> _Cropped:
        if self.preprocessing.tiling:
            return _Cropped(cut(picture, self.preprocessing, self.spec), picture.size)
        # Copied, because a crop without a resize is a view that would keep its whole frame alive.
        crops = [fit(picture, self.preprocessing, self.spec, place).copy() for place in self.sampling.places]
        return _Cropped(crops, picture.size)

    def _of_frames(self, frames: list[_Cropped], indices: tuple[int, ...]) -> Read:
        """Regroups each frame's crops into rows: for each crop in turn its clips, or its frames for an image model."""
        if not self.spec.frames:  # two segments may have the same nearest keyframe, which only a clip needs twice
            by_index = dict(zip(indices, frames, strict=True))
            frames, indices = list(by_index.values()), tuple(by_index)
        sizes = [frame.size for frame in frames]
        if self.preprocessing.tiling:
            return Read([tile for frame in frames for tile in frame.crops], indices, sizes)
        images: list[Pixels] = []
        for same_crop_of_each_frame in zip(*(frame.crops for frame in frames), strict=True):
            images += same_crop_of_each_frame
        rows = list(np.stack(images).reshape(-1, *self.spec.pixel_shape))
        return Read(rows, indices, sizes)


def read_for_each(frontends: Sequence[CpuFrontEnd], source: Source) -> list[Read]:
    """Decodes an input once, as the last front end would, and resizes and crops it for each of them."""
    last = frontends[-1]
    with blaming(source):
        picture = last.still(source, last.preprocessing)
        if picture is not None:
            return [each.of_still(picture) for each in frontends]

        def crops_for_each(frame: Picture) -> list[_Cropped]:
            return [each._crops(frame) for each in frontends]

        frames, indices = last.frames(source, last.choose, crops_for_each, last.preprocessing)
        return [each._of_frames([crops[at] for crops in frames], indices) for at, each in enumerate(frontends)]
