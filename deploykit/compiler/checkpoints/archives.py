"""Takes one checkpoint out of a tar, a zip or a compressed file. No member's name is ever used as a path."""

import bz2
import gzip
import lzma
import posixpath
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from deploykit.common.bundle.graphs import sha256_of
from deploykit.compiler.checkpoints.cache import cache_entry, fill_once
from deploykit.compiler.checkpoints.file_kinds import DAMAGE, kind_by_start
from deploykit.errors import ModelError, UsageError, did_you_mean, first_line, join_first, writing

SUFFIXES = (".pt", ".pth", ".th", ".bin", ".ckpt", ".pth.tar", ".safetensors")
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}


def decompressed(path: Path, name: str) -> Path:
    """Returns a decompressed copy in the cache. `name` is what messages call the file."""
    return _extracted(path, "decompressed", name, partial(_DECOMPRESSORS[kind_by_start(path)], path))


def unpacked(path: Path, member: str, name: str) -> Path:
    """Returns a copy in the cache of `member` or, without one, of the archive's only checkpoint."""
    return _extracted(path, member, name, partial(_opened_member, path, member, name))


def _extracted(path: Path, part: str, name: str, open_part: Callable[[], Any]) -> Path:
    """Copies a part of a file into the cache, once."""

    def write(destination: Path) -> None:
        with open_part() as source, writing(destination.parent), destination.open("wb") as file:
            shutil.copyfileobj(source, file)

    try:
        return fill_once(cache_entry(f"{sha256_of(path)} {part}"), write)
    except DAMAGE as error:
        raise ModelError(f"{name} is not a whole archive or compressed file ({first_line(error)}).") from error


@contextmanager
def _opened_member(path: Path, member: str, name: str) -> Iterator[IO[bytes] | None]:
    """Opens one of the archive's regular files. Links are never followed."""
    if kind_by_start(path) == "zipped":
        with zipfile.ZipFile(path) as zipped:
            files = {posixpath.normpath(info.filename): info for info in zipped.infolist() if not info.is_dir()}
            yield zipped.open(files[_chosen(list(files), member, name)])
    else:
        with tarfile.open(path) as tar:
            members = {posixpath.normpath(info.name): info for info in tar if info.isfile()}
            yield tar.extractfile(members[_chosen(list(members), member, name)])


def _chosen(names: list[str], member: str, archive: str) -> str:
    if member:
        if posixpath.normpath(member) not in names:
            hint = did_you_mean(member, names)
            raise UsageError(f"{archive} is not there{hint}; the archive holds {join_first(names)}.")
        return posixpath.normpath(member)
    found = [name for name in names if name.lower().endswith(SUFFIXES) and not posixpath.basename(name).startswith(".")]
    if len(found) != 1:
        holds = f"{len(found)} checkpoints among {join_first(found or names) or 'no files'}"
        raise UsageError(f"The archive {archive} holds {holds}; name one with #member=PATH.")
    return found[0]
