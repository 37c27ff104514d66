"""Writes the files of `predict --draw` and `predict --masks`. It replaces only those that it has written itself."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from deploykit.cli.picture_names import PictureNames
from deploykit.cli.stdin import STDIN_NAME
from deploykit.common.bundle.manifest import Manifest
from deploykit.common.host.scratch import scratch_folder
from deploykit.common.tasks.drawing import Canvas
from deploykit.errors import UsageError, writing
from deploykit.results import Result
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.resize import Picture
from deploykit.runtime.media.signatures import is_signed, signed
from deploykit.runtime.media.source import MediaError, blaming, may_be_video

if TYPE_CHECKING:
    from deploykit.runtime.media.video import FrameCursor

_LONGEST_JPEG_SIDE = 65_500


class PictureWriter:
    """Writes the pictures of each result. Close it afterwards.

    Raises:
        UsageError: The bundle gives nothing of the kind, or a folder lies among the inputs.
    """

    def __init__(self, manifest: Manifest, draw: Path | None, masks: Path | None, inputs: Iterable[str]) -> None:
        self._task = manifest.make_task()
        if masks and not self._task.has_masks:
            raise UsageError(
                f"--masks needs a segmenter, and this bundle's task is {manifest.meaning.task}; leave it out."
            )
        if draw and not self._task.draws:
            raise UsageError(
                f"--draw shows boxes or masks, and this bundle's task is {manifest.meaning.task}; leave it out."
            )
        self._cleanup = ExitStack()
        self._draw = draw and _PictureFolder(draw, "--draw", ".jpg", self._cleanup)
        self._masks = masks and _PictureFolder(masks, "--masks", ".png", self._cleanup)
        self._folders = [folder for folder in (self._draw, self._masks) if folder]
        self._names = PictureNames()
        self._sources = _SourceReader(CpuFrontEnd(manifest.input, manifest.preprocessing, manifest.sampling))
        self._cleanup.callback(self._sources.close)
        for name, folder in product(inputs, self._folders):
            if os.path.isdir(name) and folder.real_path.is_relative_to(Path(name).resolve()):  # noqa: PTH112
                raise UsageError(f"{folder.path} lies in the input {name}, whose files are all read; choose another.")

    def expect(self, inputs: Iterable[str], done: int = 0) -> None:
        """Names the pictures of these inputs, and raises UsageError now if it is clear that one cannot be written.

        An earlier run has written those of the first `done`.
        """
        for position, input in enumerate(inputs):
            name = self._names.of(input)
            if position < done or not os.path.isfile(input):  # noqa: PTH113
                continue
            for folder in self._folders:
                folder.check_input(input)
                if not may_be_video(input):  # which frames of a video are taken is not known yet
                    folder.check_free(name)

    def write(self, result: Result) -> None:
        """Writes one result's pictures. Raises InputError if its input cannot be read again."""
        for folder in self._folders:
            folder.check_input(result.input)
        masks = self._task.masks_as_png(result) if self._masks else []
        for position, frame in sorted(enumerate(result.frames or [None]), key=lambda pair: pair[1] or 0):
            name = self._names.of(result.input, frame)
            if self._masks:
                self._masks.write(name, masks[position])
            if self._draw:
                canvas = Canvas(self._sources.image(result.input, frame), _LONGEST_JPEG_SIDE)
                self._task.draw(canvas, result, position)
                self._draw.write(name, canvas.as_jpeg(quality=90))

    def close(self) -> None:
        self._cleanup.close()


class _PictureFolder:
    """The folder of one flag."""

    def __init__(self, path: Path, flag: str, suffix: str, cleanup: ExitStack) -> None:
        if path.exists() and not path.is_dir():
            raise UsageError(f"{flag} takes a folder, and {path} is a file; choose another.")
        self.path = path
        self.real_path = path.resolve()
        self._flag = flag
        self._suffix = suffix
        self._cleanup = cleanup
        self._scratch: Path | None = None

    def check_input(self, input: str) -> None:
        if input == STDIN_NAME or not os.path.exists(input):  # noqa: PTH110
            return
        if self.real_path in (Path(input).parent.resolve(), Path(input).resolve().parent):
            raise UsageError(f"{input} lies where the pictures go, and could be overwritten; choose another folder.")

    def check_free(self, name: str) -> Path:
        """Returns the path of a picture. Raises UsageError if anything but an earlier run's picture is there."""
        file = self.path / f"{name}{self._suffix}"
        if os.path.lexists(file) and not is_signed(file):
            raise UsageError(
                f"{file} was not written by deploykit, or was changed since, so it is left alone; "
                f"give {self._flag} another folder, or move that file away."
            )
        return file

    def write(self, name: str, picture: bytes) -> None:
        with writing(self.path):
            if self._scratch is None:
                self.path.mkdir(parents=True, exist_ok=True)
                self._scratch = self._cleanup.enter_context(scratch_folder(self.path))
            partial = self._scratch / "partial"  # half a picture would pass for a user's file in the next run
            partial.write_bytes(signed(picture))
            partial.replace(self.check_free(name))


class _SourceReader:
    """Decodes inputs again, to draw on them. A video stays open, so that all its windows cost one pass."""

    def __init__(self, frontend: CpuFrontEnd) -> None:
        self._frontend = frontend
        self._open_video = ExitStack()
        self._cursor: FrameCursor[Image.Image] | None = None
        self._last_taken = ("", 0)

    def image(self, input: str, frame: int | None) -> Image.Image:
        with blaming(input):
            if frame is not None:
                return self._frame(input, frame)
            if picture := self._frontend.still(input, None):
                return picture.as_shown()
            raise MediaError("changed while it was read")

    def close(self) -> None:
        self._open_video.close()

    def _frame(self, input: str, frame: int) -> Image.Image:
        from deploykit.runtime.media.video import Video  # PyAV is slow to import

        last_input, last_frame = self._last_taken
        if self._cursor is None or input != last_input or frame <= last_frame:
            self._cursor = None
            self._open_video.close()
            self._cursor = self._open_video.enter_context(
                Video(input, self._frontend.limits, Picture.as_shown).cursor()
            )
        self._last_taken = (input, frame)
        (image,), _ = self._cursor.take([frame])
        return image
