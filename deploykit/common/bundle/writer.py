"""Writes a bundle beside its destination and swaps it in, so that the old one stays whole until the new one is."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path

from deploykit.common.bundle.manifest import FORMAT_VERSION, MANIFEST_FILE, REPORT_FILE, Manifest
from deploykit.common.bundle.reader import Bundle, own_file_names, version_of
from deploykit.common.host.scratch import held, remove_abandoned, write_atomically
from deploykit.errors import BundleError, UsageError, writing

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_END_OF_REPORT_TITLE = b": deploykit report</title>"


def write_manifest(folder: Path, manifest: Manifest, report: Callable[[Manifest, str], bytes] | None = None) -> None:
    """Writes the manifest, and the page that `report` makes of it and its version.

    The report comes last. A kill between the two leaves a whole bundle, whose report names the version before it.
    """
    if report:
        files = {name: record for name, record in manifest.files.items() if name != REPORT_FILE}
        manifest = manifest.model_copy(update={"files": files, "has_report": True})
    content = (manifest.model_dump_json(indent=1) + "\n").encode()
    page = report(manifest, version_of(content)) if report else None
    write_atomically(folder / MANIFEST_FILE, content)
    if page:
        write_atomically(folder / REPORT_FILE, page)


def update_manifest(bundle: Bundle, report: Callable[[Manifest, str], bytes] | None = None) -> bool:
    """Stores the manifest of an open bundle. Returns False, and stores nothing, if its folder holds another by now."""
    folder = bundle.folder.resolve()
    with writing(folder), locked(folder):
        try:
            if Bundle.open(folder).version != bundle.version:
                return False
        except BundleError:
            return False
        if report and folder / REPORT_FILE in _foreign_entries(folder):
            raise UsageError(
                f"{folder / REPORT_FILE} is not the bundle's, and its report needs the name; move it away."
            )
        write_manifest(folder, bundle.manifest.model_copy(update={"format_version": FORMAT_VERSION}), report)
    return True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps the processes that change a folder apart, where the system can lock one."""
    with ExitStack() as cleanup:
        with suppress(ImportError, OSError):
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield


@dataclass(frozen=True)
class Staging:
    folder: Path
    """Empty at first, and the new bundle in the end."""
    failed_report: Path
    """Where the report of a failed export can be kept."""


@contextmanager
def staged(destination: Path) -> Iterator[Staging]:
    """Yields a staging folder, which becomes `destination` if the block ends without an error."""
    destination = destination.resolve()
    salvage = partial(_salvage, destination=destination)
    cleanup = ExitStack()
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        for parent in (destination.parent, destination):
            remove_abandoned(parent, _workspace_prefix(destination), salvage)
        _users_entries(destination)  # refuse before the work, not only after it
        workspace = cleanup.enter_context(held(partial(_make_workspace, destination), salvage))
    except OSError as error:
        raise UsageError(f"Cannot write a bundle at {destination}: {error.strerror}; choose another -o.") from error
    with writing(destination), cleanup:
        new = workspace / "new"
        new.mkdir()
        yield Staging(new, _free_path(workspace.with_name(_failed_report_name(destination)), _is_report))
        with locked(destination):
            _commit(new, destination)


def _workspace_prefix(destination: Path) -> str:
    return f".{destination.name}.partial-"


def _failed_report_name(destination: Path) -> str:
    return f"{destination.name}.failed.html"


def _is_report(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _END_OF_REPORT_TITLE in file.read(4096)
    return False


def _free_path(wanted: Path, may_replace: Callable[[Path], bool] = lambda _: False) -> Path:
    """Returns the first of `notes.txt`, `notes-2.txt` and so on that is free, or may be replaced."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2))
    return next(path for path in chain([wanted], numbered) if not os.path.lexists(path) or may_replace(path))


def _make_workspace(destination: Path) -> Path:
    """Makes a folder beside the destination, or inside it if that is a mount point, which no folder can move into."""
    prefix = _workspace_prefix(destination)
    if not destination.exists() or not os.access(destination, os.W_OK):
        return Path(tempfile.mkdtemp(prefix=prefix, dir=destination.parent))
    inside = Path(tempfile.mkdtemp(prefix=prefix, dir=destination))
    try:
        return inside.rename(destination.with_name(inside.name))
    except OSError:
        return inside


def _users_entries(destination: Path) -> list[Path]:
    """Lists what the user has put into the bundle that is being replaced. Raises if it is not a bundle."""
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
    """Fills a folder that cannot be swapped. The manifest goes first, so a kill leaves what export will replace."""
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


def _salvage(workspace: Path, destination: Path) -> None:
    """Moves the user's own files from the old bundle to the new. A job that has one open goes on writing to it."""
    if (workspace / "old").exists() and not destination.exists():  # stopped between the two renames
        (workspace / "old").rename(destination)
    for replaced in (workspace / "old", workspace / "swapped"):
        with suppress(BundleError):  # it is not there, or was empty
            for entry in _foreign_entries(replaced):
                entry.rename(_free_path(destination / entry.name))  # after a kill, the user may have used its name
