"""Finds the photos and videos in a folder."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from deploykit.common.core.filetypes import PHOTO_SUFFIXES, is_media, numbered_frames
from deploykit.errors import DeploykitError, join_first

log = logging.getLogger(__name__)

_DEEPEST = 6


def walk(folder: Path, clips: bool = False) -> Iterator[Path]:
    """Yields the media files at any depth in sorted order, skipping hidden ones. Follows links, but not in circles.

    With `clips`, a folder of numbered frames is one input, in place of its files.
    """
    skipped: Counter[str] = Counter()
    has_noted_frames = False
    has_warned_of_names = False

    def visit(current: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        nonlocal has_noted_frames, has_warned_of_names
        real = current.resolve()
        if real in ancestors:
            return
        try:
            names = sorted(os.listdir(current))  # noqa: PTH208 - names take far less memory than paths
        except OSError as error:
            raise DeploykitError(f"Cannot list the folder {current}: {error.strerror}.") from error
        if clips and numbered_frames(current):
            if not has_noted_frames:
                log.info("The model takes clips, so a folder of numbered frames, such as %s, is one clip.", current)
            has_noted_frames = True
            yield current
            return
        if clips and not has_warned_of_names and (frame := _frame_numbered_inside(names)):
            log.warning(
                "The photos of %s look like frames, but are read as separate inputs, because the number in a name "
                "such as %s is not at its end. To make each such folder one clip, name its frames like img_0001%s.",
                current,
                frame,
                Path(frame).suffix,
            )
            has_warned_of_names = True
        for name in names:
            path = current / name
            if _is_hidden(name):
                skipped["hidden"] += 1
            elif path.is_dir():
                yield from visit(path, (*ancestors, real))
            elif is_media(path):
                yield path
            else:
                skipped[path.suffix.lower() or "no extension"] += 1

    yield from visit(folder, ())
    if skipped:
        kinds = join_first(kind for kind, _ in skipped.most_common())
        log.info("Skipped %d hidden or non-media files in %s (%s).", skipped.total(), folder, kinds)


def _frame_numbered_inside(names: list[str]) -> str | None:
    """Returns the first photo's name if the photos differ only in a number before the end, as `0001_rgb.jpg` may."""
    photos = [name for name in names if not _is_hidden(name) and Path(name).suffix.lower() in PHOTO_SUFFIXES]
    pieces = [re.findall(r"\d+|\D+", Path(name).stem) for name in photos]
    columns = list(zip_longest(*pieces, fillvalue=""))
    varying = [column for column in columns if len(set(column)) > 1]
    is_one_number = len(varying) == 1 and all(map(str.isdecimal, varying[0]))
    return photos[0] if is_one_number and varying[0] is not columns[-1] else None


def class_folders(root: Path) -> list[str]:
    """Returns the subfolders' names sorted as text, which is how torchvision's ImageFolder numbers its classes."""
    return sorted(entry.name for entry in root.iterdir() if entry.is_dir() and not _is_hidden(entry.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def files_under(folder: Path, with_folders: bool = False, depth: int = _DEEPEST) -> Iterator[Path]:
    """Yields files of any kind down to a depth, in sorted order, passing over folders that may not be listed."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    for entry in entries:
        if _is_hidden(entry.name):
            continue
        path = folder / entry.name
        is_folder = path.is_dir() if entry.is_symlink() else entry.is_dir()  # the entry's own test raises on a loop
        if with_folders or not is_folder:
            yield path
        is_circle = is_folder and entry.is_symlink() and folder.resolve().is_relative_to(path.resolve())
        if is_folder and depth and not is_circle:
            yield from files_under(path, with_folders, depth - 1)


def photos_under(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix.lower() in PHOTO_SUFFIXES]
