"""Takes one checkpoint out of a tar, a zip or a compressed file. No member's name is ever used as a path."""

import bz2
import gzip
import hashlib
import lzma
import os
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from deploykit.common.bundle.graphs import sha256_of
from deploykit.common.host.locations import cache_dir
from deploykit.errors import ModelError, UsageError, did_you_mean, first_line, join_first, writing

SUFFIXES = (".pt", ".pth", ".th", ".bin", ".ckpt", ".pth.tar", ".safetensors")
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError)
_OLD_TORCH_MEMBERS = {"sys_info", "pickle", "tensors", "storages"}


def is_archive(path: Path) -> bool:
    """Tells whether a file is a tar or zip of other files.

    The content decides: a `.pth.tar` is seldom a tar, and what `torch.save` writes is itself a zip, or was a tar.
    """
    if (names := names_in_zip(path)) is not None:
        return "data.pkl" not in names
    try:
        with tarfile.open(path) as tar:
            first = tar.next()
    except (*_DAMAGE, OSError):
        return False
    return first is not None and first.name not in _OLD_TORCH_MEMBERS


def names_in_zip(path: Path) -> set[str] | None:
    """Returns the names of a zip's members without their folders, or None for a damaged zip or any other file."""
    if not _starts_as_zip(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            return {posixpath.basename(name) for name in archive.namelist()}
    except zipfile.BadZipFile:
        return None


def is_compressed(path: Path) -> bool:
    header = _header(path)
    is_safetensors = header[8:9] == b"{"  # it starts with a length, which may look like any magic number
    return header.startswith(tuple(_DECOMPRESSORS)) and not is_safetensors


def decompressed(path: Path, name: str) -> Path:
    """Returns a decompressed copy in the cache. `name` is what messages call the file."""
    decompress = next(function for magic, function in _DECOMPRESSORS.items() if _header(path).startswith(magic))
    return _extracted(path, "decompressed", name, lambda _: decompress(path))


def unpacked(path: Path, member: str | None, name: str) -> Path:
    """Returns a copy in the cache of `member` or, without one, of the archive's only checkpoint."""

    def open_member(stack: ExitStack) -> IO[bytes] | None:
        members = _members(path, stack)
        return members[_chosen(list(members), member, name)]()

    return _extracted(path, member, name, open_member)


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _starts_as_zip(path: Path) -> bool:
    """`zipfile` looks only at a file's end, so it would also open a tar whose last member is a checkpoint."""
    return _header(path).startswith(b"PK")


def _extracted(path: Path, part: str | None, name: str, open_part: Callable[[ExitStack], IO[bytes] | None]) -> Path:
    """Copies a part of a file into the cache, once."""
    key = hashlib.sha256(os.fsencode(f"{sha256_of(path)} {part}")).hexdigest()[:32]
    destination = cache_dir() / "downloads" / key
    destination.parent.mkdir(parents=True, exist_ok=True)
    unfinished = destination.with_suffix(".partial")
    with FileLock(destination.with_suffix(".lock")), ExitStack() as stack:
        if destination.exists():
            return destination
        stack.callback(unfinished.unlink, missing_ok=True)
        try:
            source = open_part(stack)
            assert source is not None
            with source, writing(destination.parent), unfinished.open("wb") as file:
                shutil.copyfileobj(source, file)
        except _DAMAGE as error:
            raise ModelError(f"{name} is not a whole archive or compressed file ({first_line(error)}).") from error
        return unfinished.replace(destination)


def _members(path: Path, stack: ExitStack) -> dict[str, Callable[[], IO[bytes] | None]]:
    """Maps each regular file's name to a function that opens it. Links are never followed."""
    if _starts_as_zip(path):
        zipped = stack.enter_context(zipfile.ZipFile(path))
        files = [info for info in zipped.infolist() if not info.is_dir()]
        return {posixpath.normpath(info.filename): partial(zipped.open, info) for info in files}
    tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115
    return {posixpath.normpath(info.name): partial(tar.extractfile, info) for info in tar if info.isfile()}


def _chosen(names: list[str], member: str | None, archive: str) -> str:
    if member:
        if posixpath.normpath(member) not in names:
            raise UsageError(
                f"{archive} is not there{did_you_mean(member, names)}; the archive holds {join_first(names)}."
            )
        return posixpath.normpath(member)
    found = [name for name in names if name.lower().endswith(SUFFIXES) and not posixpath.basename(name).startswith(".")]
    if len(found) != 1:
        holds = f"{len(found)} checkpoints among {join_first(found or names) or 'no files'}"
        raise UsageError(f"The archive {archive} holds {holds}; name one with #member=PATH.")
    return found[0]
