"""Writes the files of `predict --draw` and `predict --masks`."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from deploykit.bundle.manifest import Manifest
from deploykit.errors import UsageError, writing
from deploykit.media.cpu import CpuFrontEnd
from deploykit.media.drawing import drawn, mask_as_png, mask_of_each_frame
from deploykit.media.resize import Picture
from deploykit.media.source import blaming
from deploykit.results import Result

log = logging.getLogger(__name__)


class PictureWriter:
    """Names each file after its input, and a video's also after the frame: `clip.000042.jpg`.

    Raises:
        UsageError: The bundle gives nothing of the kind, or a folder lies among the inputs.
    """

    def __init__(self, manifest: Manifest, draw: Path | None, masks: Path | None, inputs: Iterable[str]) -> None:
        if masks and manifest.task != "segmentation":
            raise UsageError(f"--masks needs a segmenter, and this bundle's task is {manifest.task}; leave it out.")
        if not manifest.places:
            raise UsageError(f"--draw shows boxes or masks, and this bundle's task is {manifest.task}; leave it out.")
        self._draw, self._masks = draw, masks
        self._folders = [folder.resolve() for folder in (draw, masks) if folder]
        # A result names the frames that were taken, so they must not be moved to keyframes again.
        exact = manifest.sampling.model_copy(update={"keyframes": False})
        self._reader = CpuFrontEnd(manifest.input, manifest.preprocessing, exact)
        self._stems: dict[str, str] = {}
        self._taken: set[str] = set()
        for name in inputs:
            for folder in self._folders:
                if Path(name).is_dir() and folder.is_relative_to(Path(name).resolve()):
                    raise UsageError(f"{folder} lies in the input {name}, whose files are all read; choose another.")

    def stem_of(self, name: str) -> str:
        """Inputs of one name in several folders get numbers, in the order in which they are asked for."""
        if name not in self._stems:
            if Path(name).resolve().parent in self._folders:
                raise UsageError(f"{name} lies where the pictures go, and could be overwritten; choose another folder.")
            own = Path(name).stem.strip("<>")  # as in <stdin>
            stem, number = own, 1
            while stem.casefold() in self._taken:
                number += 1
                stem = f"{own}-{number}"
            if number > 1:
                log.warning("An earlier input has the name of %s, so its pictures are called %s.", name, stem)
            self._taken.add(stem.casefold())
            self._stems[name] = stem
        return self._stems[name]

    def write(self, result: Result) -> None:
        stem = self.stem_of(result.input)
        frames = result.frames or (None,)
        names = [stem if frame is None else f"{stem}.{frame:06}" for frame in frames]
        masks = [None] * len(frames) if result.mask is None else mask_of_each_frame(result.mask)
        if self._masks:
            with writing(self._masks):
                self._masks.mkdir(parents=True, exist_ok=True)
                for name, mask in zip(names, masks, strict=True):
                    assert mask is not None
                    (self._masks / f"{name}.png").write_bytes(mask_as_png(mask))
        if self._draw:
            with writing(self._draw):
                self._draw.mkdir(parents=True, exist_ok=True)
                for name, frame, mask, image in zip(names, frames, masks, self._images(result), strict=True):
                    own = [each for each in result.predictions if each.frame in (None, frame)]
                    drawn(image, own, mask).save(self._draw / f"{name}.jpg", quality=90)

    def _images(self, result: Result) -> Iterator[Image.Image]:
        with blaming(result.input):
            if frames := result.frames:
                images, _ = self._reader.frames(result.input, lambda _: frames, Picture.as_shown, None)
            else:
                picture = self._reader.still(result.input, None)
                images = [picture.as_shown()] if picture else []
        return iter(images)
