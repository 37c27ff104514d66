"""Finds the photos and videos in a folder."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from deploykit.core.filetypes import is_media, numbered_frames
from deploykit.errors import DeploykitError, some

log = logging.getLogger(__name__)


def walk(folder: Path, clips: bool = False) -> Iterator[Path]:
    """Yields the media files at any depth in sorted order, skipping hidden ones. Follows links, but not in circles.

    With `clips`, a folder of numbered frames is one input, in place of its files.
    """
    skipped: Counter[str] = Counter()
    has_noted_frames = False

    def visit(current: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        nonlocal has_noted_frames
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
        kinds = some(kind for kind, _ in skipped.most_common())
        log.info("Skipped %d hidden or non-media files in %s (%s).", skipped.total(), folder, kinds)


def class_folders(root: Path) -> list[str]:
    """Returns the subfolders' names sorted as text, which is how torchvision's ImageFolder numbers its classes."""
    return sorted(entry.name for entry in root.iterdir() if entry.is_dir() and not _is_hidden(entry.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
