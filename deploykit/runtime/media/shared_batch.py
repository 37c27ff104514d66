"""A batch for several front ends in turn. A photo is read once, and what is slow to decode is decoded once."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import simplejpeg
from PIL import Image

from deploykit.errors import InputError
from deploykit.runtime.media.cpu import CpuFrontEnd, read_for_each
from deploykit.runtime.media.frontend import FrontEnd, Loaded
from deploykit.runtime.media.resize import LARGE_PIXELS, Picture
from deploykit.runtime.media.source import Read, Source, content_of, may_be_video, outcome_of


class SharedBatch:
    """The last front end gets exactly the pixels that it would get alone."""

    def __init__(self, sources: Sequence[Source], frontends: Sequence[FrontEnd]) -> None:
        self._frontends = frontends
        self._sources = [source if may_be_video(source) else content_of(source) for source in sources]
        self._small_jpegs = {position for position, source in enumerate(self._sources) if _is_small_jpeg(source)}
        self._ready: dict[int, list[Read] | InputError] = {}
        """For the position of each input that is decoded once: what each front end made of it, or its error."""
        self._photos: dict[int, Picture] = {}
        """The small JPEGs that an earlier turn decoded in full."""

        on_cpu = [frontend for frontend in frontends if isinstance(frontend, CpuFrontEnd)]
        if len(on_cpu) == len(frontends):  # DALI decodes on the GPU, for each variant anew
            for position, source in enumerate(self._sources):
                # What is quick to decode is resized for a later variant only if it is handed on.
                is_quick = position in self._small_jpegs or isinstance(source, np.ndarray | Image.Image | Picture)
                if not is_quick:
                    self._ready[position] = outcome_of(source, partial(read_for_each, on_cpu, source))

    def load(self, turn: int, positions: Sequence[int]) -> Loaded:
        """Returns what the front end at index `turn` makes of the inputs at these positions."""
        frontend = self._frontends[turn]
        if not isinstance(frontend, CpuFrontEnd):
            return frontend.load([self._sources[position] for position in positions])
        return Loaded.of(self._read(frontend, turn, position) for position in positions)

    def _read(self, frontend: CpuFrontEnd, turn: int, position: int) -> Read | InputError:
        if ready := self._ready.get(position):
            return ready if isinstance(ready, InputError) else ready[turn]
        source = self._sources[position]
        if frontend.preprocessing.reduced_decoding or position not in self._small_jpegs:
            return frontend.read_or_error(source)
        return outcome_of(source, lambda: self._read_small_jpeg(frontend, position))

    def _read_small_jpeg(self, frontend: CpuFrontEnd, position: int) -> Read:
        source = self._sources[position]
        picture = self._photos.get(position) or frontend.still(source, None)
        if picture is None:  # Motion JPEG, which starts as a photo does
            return frontend.read(source)
        self._photos[position] = picture
        return frontend.of_still(picture)


def _is_small_jpeg(source: Source) -> bool:
    if isinstance(source, bytes):
        with suppress(ValueError):
            height, width, *_ = simplejpeg.decode_jpeg_header(source)
            return bool(height * width < LARGE_PIXELS)
    return False
