"""Folders for unfinished files, and writing through them. A killed process cannot remove its own, so the next does."""

import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from deploykit.errors import writing

_PREFIX = ".deploykit-partial-"
_LOCK = "lock"


def scratch_folder(parent: Path) -> AbstractContextManager[Path]:
    """Gives a new hidden folder in `parent` for a block. First it removes those that were abandoned there."""
    remove_abandoned(parent, _PREFIX)
    return held(lambda: Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)))


@contextmanager
def held(make_folder: Callable[[], Path], salvage: Callable[[Path], None] = lambda _: None) -> Iterator[Path]:
    """Makes a scratch folder, locks it to show that it is in use, and removes it afterwards.

    Args:
        make_folder: Makes a new folder. It is called again if another process took that for abandoned before the lock.
        salvage: Moves out what must not be removed. If it raises, the folder stays.
    """
    with ExitStack() as cleanup:
        while not _take(folder := make_folder(), salvage, cleanup):
            pass
        yield folder


def remove_abandoned(parent: Path, prefix: str, salvage: Callable[[Path], None] = lambda _: None) -> None:
    """Removes the scratch folders that no process holds, whether or not they still have their lock's file."""
    for folder in parent.glob(f"{glob.escape(prefix)}*"):
        with suppress(OSError), ExitStack() as cleanup:  # it may be another user's
            if folder.is_dir() and not folder.is_symlink():
                _take(folder, salvage, cleanup)


def _take(folder: Path, salvage: Callable[[Path], None], cleanup: ExitStack) -> bool:
    """Locks a folder, and has `cleanup` remove it. Returns False if another process holds it, or has removed it."""
    from filelock import FileLock, Timeout  # slow to import

    def remove() -> None:
        with lock:
            salvage(folder)
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # Windows and NFS keep the lock's file until it is released
            folder.rmdir()

    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except (Timeout, FileNotFoundError, FileExistsError):  # the last is `mkdir`'s, for a folder that has just gone
        return False
    cleanup.callback(remove)
    return (folder / _LOCK).exists()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file, which replaces `path` if the block ends well. No reader, and no crash, sees a part of it."""
    with writing(path), scratch_folder(path.parent) as scratch:
        partial = scratch / "partial"
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def write_atomically(path: Path, *parts: bytes) -> None:
    with replacing(path) as file:
        file.writelines(parts)
