"""Writes a bundle beside its destination and swaps it in, so that the old one stays whole until the new one is."""

import ctypes
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from deploykit.bundle.manifest import MANIFEST_FILE, Manifest
from deploykit.bundle.reader import own_file_names
from deploykit.errors import BundleError, UsageError, writing
from deploykit.host.atomic import write_atomically

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST_FILE, (manifest.model_dump_json(indent=1) + "\n").encode())


@dataclass(frozen=True)
class Staging:
    folder: Path
    """Empty at first, and the new bundle in the end."""
    failed_report: Path
    """Where the report of a failed export can be kept."""


@contextmanager
def staged(destination: Path) -> Iterator[Staging]:
    """Its folder becomes `destination` if the block ends without an error."""
    destination = destination.resolve()
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(destination)
        _users_entries(destination)  # refuse before the work, not only after it
        workspace = _make_workspace(destination)
    except OSError as error:
        raise UsageError(f"Cannot write a bundle at {destination}: {error.strerror}; choose another -o.") from error
    try:
        with writing(destination), FileLock(workspace / "lock"):
            new = workspace / "new"
            new.mkdir()
            yield Staging(new, workspace.with_name(_failed_report_name(destination)))
            _commit(new, destination)
    finally:
        _discard(workspace, destination)


def _workspace_prefix(destination: Path) -> str:
    return f".{destination.name}.partial-"


def _failed_report_name(destination: Path) -> str:
    return f"{destination.name}.failed.html"


def _make_workspace(destination: Path) -> Path:
    """Beside the destination if a folder can move from there into it, which it cannot into a mount point."""
    prefix = _workspace_prefix(destination)
    if not destination.exists() or not os.access(destination, os.W_OK):
        return Path(tempfile.mkdtemp(prefix=prefix, dir=destination.parent))
    inside = Path(tempfile.mkdtemp(prefix=prefix, dir=destination))
    try:
        return inside.rename(destination.with_name(inside.name))
    except OSError:
        return inside


def _users_entries(destination: Path) -> list[Path]:
    """What the user has put into the bundle that is being replaced. Raises if it is not a bundle."""
    if Path.cwd().is_relative_to(destination):
        raise UsageError(f"{destination} holds the current folder and cannot be replaced; choose another -o.")
    if not destination.exists():
        return []
    prefix, expected = _workspace_prefix(destination), ("lost+found", _failed_report_name(destination))
    if destination.is_dir() and all(name in expected or name.startswith(prefix) for name in os.listdir(destination)):  # noqa: PTH208
        return []
    try:
        return _foreign_entries(destination)
    except BundleError as error:
        raise UsageError(
            f"{destination} exists and is not a bundle, so it is left alone; choose another -o or remove it."
        ) from error


def _foreign_entries(bundle: Path) -> list[Path]:
    own = own_file_names(bundle)
    return [entry for entry in bundle.iterdir() if entry.name not in own]


def _commit(new: Path, destination: Path) -> None:
    for file in new.iterdir():
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
    for entry in _users_entries(destination):
        if (new / entry.name).exists():
            raise UsageError(f"{entry} is not the old bundle's and the new bundle needs its name; move it away.")
    if new.is_relative_to(destination):
        _replace_files(new, destination)
    elif not destination.exists():
        new.rename(destination)
    else:
        whole = new.rename(new.with_name("swapped"))  # under this name lies a whole bundle, the new or the old
        if not _exchange(whole, destination):
            destination.rename(new.with_name("old"))
            whole.rename(destination)


def _replace_files(new: Path, destination: Path) -> None:
    """For a folder that cannot be swapped. The manifest goes first, so that a kill leaves what export will replace."""
    if (destination / MANIFEST_FILE).exists():
        own = own_file_names(destination)
        for entry in destination.iterdir():
            if entry.name in own and not (new / entry.name).exists():
                entry.unlink()
    for file in sorted(new.iterdir(), key=lambda file: file.name != MANIFEST_FILE):
        file.replace(destination / file.name)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    return bool(renameat2 and renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def _discard(workspace: Path, destination: Path) -> None:
    """The user's own files are moved on, never copied, so that a job which has one open goes on writing to it."""
    if (workspace / "old").exists() and not destination.exists():  # stopped between the two renames
        (workspace / "old").rename(destination)
    for replaced in (workspace / "old", workspace / "swapped"):
        with suppress(BundleError):  # it is not there, or was empty
            for entry in _foreign_entries(replaced):
                entry.replace(destination / entry.name)
    shutil.rmtree(workspace, ignore_errors=True)


def _remove_abandoned(destination: Path) -> None:
    """Clears what a killed export left. A running export holds the lock of its workspace."""
    pattern = f"{glob.escape(_workspace_prefix(destination))}*/lock"
    for lock in [*destination.parent.glob(pattern), *destination.glob(pattern)]:
        with suppress(Timeout):
            with FileLock(lock, timeout=0):
                pass  # released first, because Windows cannot remove a file that is held
            _discard(lock.parent, destination)
