"""Writes the files of `predict --draw` and `predict --masks`. It replaces only those that it has written itself.

It knows them by a signature: a comment with the hash of the rest of the file. So a mask that was corrected by hand is
the user's.
"""

import hashlib
import logging
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from deploykit.cli.stdin import STDIN_NAME
from deploykit.common.bundle.manifest import Manifest
from deploykit.common.host.scratch import scratch_folder
from deploykit.common.tasks.drawing import Canvas
from deploykit.errors import UsageError, writing
from deploykit.results import Result
from deploykit.runtime.media.cpu import CpuFrontEnd
from deploykit.runtime.media.resize import Picture
from deploykit.runtime.media.source import MediaError, blaming, may_be_video

if TYPE_CHECKING:
    from deploykit.runtime.media.encoding import VideoWriter
    from deploykit.runtime.media.frames import Frame
    from deploykit.runtime.media.video import FrameCursor

log = logging.getLogger(__name__)

_LONGEST_STEM_BYTES = 230  # of the 255 of a file's name; the rest is for a number, a frame and a suffix
_ENDS_LIKE_A_FRAME = re.compile(r"(.*)\.\d{6,}", re.DOTALL)
_LONGEST_JPEG_SIDE = 65_500
_LONGEST_VIDEO_SIDE = 4096  # that browsers decode
_SIGNATURE = b"Written by deploykit, sha256 "
_PNG = b"\x89PNG"
_END_OF_PNG_HEADER = 33  # IHDR must come first
_END_OF_JFIF_HEADER = 20


class PictureWriter:
    """Writes the pictures of each result. Close it afterwards."""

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
        self._frontend = CpuFrontEnd(manifest.input, manifest.preprocessing, manifest.sampling)
        self._open_video = self._cleanup.enter_context(ExitStack())
        self._cursor: FrameCursor[Image.Image] | None = None
        self._last_taken = ("", 0)
        self._checked_input = ""
        for name, folder in product(inputs, self._folders):
            if os.path.isdir(name) and folder.real_path.is_relative_to(Path(name).resolve()):  # noqa: PTH112
                raise UsageError(f"{folder.path} lies in the input {name}, whose files are all read; choose another.")

    def expect(self, inputs: Iterable[str], done: int = 0, as_videos: bool = False) -> None:
        """Names the pictures of these inputs, and raises UsageError now if it is clear that one cannot be written.

        An earlier run has written those of the first `done`. With `as_videos`, a video is drawn as an MP4.
        """
        for position, input in enumerate(inputs):
            name = self._names.of(input)
            if position < done or not os.path.isfile(input):  # noqa: PTH113
                continue
            for folder in self._folders:
                folder.check_input(input)
                if not may_be_video(input):  # which frames of a video are taken is not known yet
                    folder.check_free(name)
                elif as_videos and folder is self._draw:
                    folder.check_free(name, ".mp4")

    @property
    def draws(self) -> bool:
        return self._draw is not None

    def writing_frames(self, frames: Iterable[tuple["Frame | None", Result | None]]) -> Iterator[Result]:
        """Yields the results of one input, and draws every frame, with the latest result, into one video."""
        video = latest = None
        with ExitStack() as finish:
            for frame, result in frames:
                latest = result or latest
                assert latest is not None
                if result:
                    self.write(result, draw=frame is None)
                if frame and self._draw:
                    with blaming(latest.input):
                        canvas = Canvas(frame.decoded.picture().as_shown(), _LONGEST_VIDEO_SIDE)
                    self._task.draw(canvas, latest, position=0)
                    name = self._names.of(latest.input)
                    video = video or finish.enter_context(self._draw.video(name, *canvas.size[::-1], frame.rate))
                    with writing(self._draw.path):
                        video.write(np.asarray(canvas.image), frame.start)
                if result:
                    yield result

    def write(self, result: Result, draw: bool = True) -> None:
        """Writes one result's pictures. Raises InputError if its input cannot be read again."""
        if result.input != self._checked_input:
            self._checked_input = result.input
            for folder in self._folders:
                folder.check_input(result.input)
        masks = self._task.masks_as_png(result) if self._masks else []
        for position, frame in sorted(enumerate(result.frames or [None]), key=lambda pair: pair[1] or 0):
            name = self._names.of(result.input, frame)
            if self._masks:
                self._masks.write(name, masks[position])
            if self._draw and draw:
                with blaming(result.input):
                    image = self._decoded(result.input, frame)
                canvas = Canvas(image, _LONGEST_JPEG_SIDE)
                self._task.draw(canvas, result, position)
                self._draw.write(name, canvas.as_jpeg(quality=90))

    def close(self) -> None:
        self._cleanup.close()

    def _decoded(self, input: str, frame: int | None) -> Image.Image:
        """Decodes an input again, to draw on it. A video stays open, so that all its windows cost one pass."""
        if frame is None:
            if picture := self._frontend.still(input, None):
                return picture.as_shown()
            raise MediaError("changed while it was read")
        from deploykit.runtime.media.video import FrameCursor, Video  # PyAV is slow to import

        last_input, last_frame = self._last_taken
        if self._cursor is None or input != last_input or frame <= last_frame:
            self._cursor = None
            self._open_video.close()
            self._cursor = FrameCursor(Video(input, self._frontend.limits, Picture.as_shown), self._open_video)
        self._last_taken = (input, frame)
        (image,), _ = self._cursor.take([frame])
        return image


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

    def check_free(self, name: str, suffix: str | None = None) -> Path:
        """Returns the path of a picture. Raises UsageError if anything but an earlier run's picture is there."""
        file = self.path / f"{name}{suffix or self._suffix}"
        if os.path.lexists(file) and not _is_signed(file):
            raise UsageError(
                f"{file} was not written by deploykit, or was changed since, so it is left alone; "
                f"give {self._flag} another folder, or move that file away."
            )
        return file

    def write(self, name: str, picture: bytes) -> None:
        with writing(self.path):
            partial = self._partial("picture")
            partial.write_bytes(_signed(picture))
            partial.replace(self.check_free(name))

    @contextmanager
    def video(self, name: str, height: int, width: int, rate: float) -> Iterator["VideoWriter"]:
        """Gives a video to write. What it holds is kept if the input turns out damaged, or Ctrl-C ends a camera."""
        from deploykit.runtime.media.encoding import VideoWriter

        self.check_free(name, ".mp4")
        with writing(self.path):
            partial = self._partial("video")
            video = VideoWriter(partial, height, width, rate)
        try:
            yield video
        finally:
            with writing(self.path):
                video.close()
                with partial.open("r+b") as file:
                    file.write(_closing_box(hashlib.file_digest(file, "sha256").hexdigest()))
                path = partial.replace(self.check_free(name, ".mp4"))
            log.info("Wrote %s.", path)

    def _partial(self, name: str) -> Path:
        """Returns where a file is written first. Half of one would pass for a user's file in the next run."""
        if self._scratch is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._scratch = self._cleanup.enter_context(scratch_folder(self.path))
        return self._scratch / name


class PictureNames:
    """A picture is called after its input, and a video's also after the frame: `clip.000042`.

    An input whose name is taken gets a number, as in `clip-2`. The names depend only on the order of the inputs, so a
    job that is resumed gives the same ones.
    """

    def __init__(self) -> None:
        self._stems: dict[str, str] = {}
        self._tries: Counter[str] = Counter()
        self._taken: set[str] = set()
        self._taken_for_frames: set[str] = set()
        """After an input `clip.000042.jpg` this holds `clip`, since a video of that name might meet it."""

    def of(self, input: str, frame: int | None = None) -> str:
        """Returns the name without a suffix."""
        if input not in self._stems:
            self._stems[input] = self._new_stem(input)
        return self._stems[input] if frame is None else f"{self._stems[input]}.{frame:06}"

    def _new_stem(self, input: str) -> str:
        own = "stdin" if input == STDIN_NAME else Path(input).stem[:_LONGEST_STEM_BYTES]
        while len(os.fsencode(own)) > _LONGEST_STEM_BYTES:
            own = own[:-1]
        while True:
            self._tries[_folded(own)] += 1
            number = self._tries[_folded(own)]
            stem = own if number == 1 else f"{own}-{number}"
            if self._take(_folded(stem)):
                break
        if number > 1:
            log.warning("An earlier input has the name of %s, so its pictures are called %s.", input, stem)
        return stem

    def _take(self, stem: str) -> bool:
        as_frame = _ENDS_LIKE_A_FRAME.fullmatch(stem)
        if stem in self._taken or stem in self._taken_for_frames or (as_frame and as_frame[1] in self._taken):
            return False
        self._taken.add(stem)
        if as_frame:
            self._taken_for_frames.add(as_frame[1])
        return True


def _folded(stem: str) -> str:
    """Normalises a name for file systems that tell neither cases apart, nor the two ways to write an accent."""
    return unicodedata.normalize("NFD", stem).casefold()


def _signed(picture: bytes) -> bytes:
    """Adds the signature to a PNG or a JPEG that Pillow has encoded."""
    at, comment = _comment_for(picture)
    return picture[:at] + comment + picture[at:]


def _is_signed(path: Path) -> bool:
    """Tells whether the path is a file, and not a link, that is exactly as `_signed` made it."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        if path.suffix == ".mp4":
            digest, left = hashlib.sha256(), path.stat().st_size - len(_closing_box("0" * 64))
            while left > 0 and (piece := file.read(min(left, 2**20))):
                digest.update(piece)
                left -= len(piece)
            return file.read() == _closing_box(digest.hexdigest())
        content = file.read(100)
        if _SIGNATURE not in content:
            return False
        content += file.read()
    at, comment = _comment_for(content[: len(_PNG)])  # its place and its length depend on the format alone
    return _signed(content[:at] + content[at + len(comment) :]) == content


def _closing_box(sha256: str) -> bytes:
    """Returns the signature of an MP4, as a box that players pass over."""
    text = _SIGNATURE + sha256.encode()
    return (8 + len(text)).to_bytes(4) + b"free" + text


def _comment_for(picture: bytes) -> tuple[int, bytes]:
    """Returns where the comment goes, and its bytes: a tEXt chunk of PNG, or a COM segment of JPEG."""
    text = _SIGNATURE + hashlib.sha256(picture).hexdigest().encode()
    if picture.startswith(_PNG):
        data = b"Comment\0" + text
        return _END_OF_PNG_HEADER, len(data).to_bytes(4) + b"tEXt" + data + zlib.crc32(b"tEXt" + data).to_bytes(4)
    return _END_OF_JFIF_HEADER, b"\xff\xfe" + (2 + len(text)).to_bytes(2) + text
