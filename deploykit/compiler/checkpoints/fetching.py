"""Turns a checkpoint's address into a local file, by way of a cache that the processes of a host share.

An address is a path or a URL, with options after `#`: `sha256=` or `md5=` of the file as it is stored, and `member=`
for a file inside a tar or zip.
"""

import bz2
import gzip
import hashlib
import logging
import lzma
import os
import posixpath
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock

from deploykit.common.bundle.graphs import sha256_of
from deploykit.common.host.locations import cache_dir
from deploykit.common.host.textfiles import as_text
from deploykit.compiler.checkpoints.file_kinds import DAMAGE, SUFFIXES, kind_by_start, kind_of
from deploykit.errors import ModelError, UsageError, did_you_mean, first_line, join_first, writing
from deploykit.redaction import without_secrets

log = logging.getLogger(__name__)

_HASH_LENGTHS = {"sha256": 64, "md5": 32}
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}


@dataclass(frozen=True)
class Address:
    location: str
    hashes: dict[str, str]
    member: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        location, mark, fragment = text.rpartition("#")
        is_a_files_name = os.path.exists(text)  # noqa: PTH110 - Path.exists raises on a URL that is too long
        if not mark or "=" not in fragment or is_a_files_name:
            return cls(text, {})
        options = {name: value for name, _, value in (option.partition("=") for option in fragment.split("&"))}
        member = unquote(options.pop("member", ""))
        for name, value in options.items():
            if name not in _HASH_LENGTHS:
                raise UsageError(f"A checkpoint takes #sha256=, #md5= and #member=, joined by &, not #{name}=.")
            if not re.fullmatch(f"[0-9a-fA-F]{{{_HASH_LENGTHS[name]}}}", value):
                raise UsageError(f"{value!r} is not a {name}, which has {_HASH_LENGTHS[name]} hexadecimal digits.")
        return cls(location, {name: value.lower() for name, value in options.items()}, member)

    @property
    def is_url(self) -> bool:
        return "://" in self.location

    def __str__(self) -> str:
        """Names the file for a log or a manifest: without a URL's password or signed query, or a file's folder."""
        if self.is_url:
            name = without_secrets(self.location).partition("#")[0]
        else:
            name = Path(self.location).name
        if self.member:
            name += f"#member={self.member}"
        return as_text(name)

    def beside(self, name: str) -> "Address":
        """Returns the address of the file of this name in the same folder."""
        if self.member:
            return Address(self.location, self.hashes, posixpath.join(posixpath.dirname(self.member), name))
        if self.is_url:
            parts = urlsplit(self.location)
            path = posixpath.join(posixpath.dirname(parts.path), quote(name))
            return Address(parts._replace(path=path).geturl(), {})
        return Address(str(Path(self.location).with_name(name)), {})

    @property
    def cached(self) -> Path:
        return _cache_entry(f"{self.location} {sorted(self.hashes.items())}")


def fetch(address: Address) -> Path:
    """Returns the local file for an address, after downloading, checking and unpacking it as needed.

    Raises:
        UsageError: There is no such file or member, or the URL is not http or https.
        ModelError: The download fails, a hash differs, or an archive is damaged.
    """
    if address.is_url:
        path = _download(address)
    else:
        path = Path(address.location).expanduser()
        if path.is_dir():
            raise UsageError(f"{path} is a folder; give the weights' file in it, or the index.json of its shards.")
        if not path.is_file():
            raise UsageError(f"There is no checkpoint file {path}.")
        if wrong := _wrong_hash(path, address):
            raise ModelError(f"The checkpoint {path} {wrong}.")
    name = str(address)
    if kind_of(path) in _DECOMPRESSORS:
        path = _decompressed(path, name)
    if address.member or kind_of(path) in ("zip", "tar"):
        return _extracted(path, address.member, name, partial(_opened_member, path, address.member, name))
    return path


def storable(text: str) -> str:
    """Returns an address of a fetched checkpoint that holds no secret, and finds it again from any folder.

    A URL may not work without its secrets, so the download is also entered in the cache under that address.
    """
    address = Address.parse(text)
    if not address.is_url:
        return str(Path(text).expanduser().absolute())
    if without_secrets(text) == text:
        return text
    path = _download(address)
    sha256 = sha256_of(path)
    public = Address(without_secrets(address.location), {"sha256": sha256})
    with suppress(OSError):  # it is there already, or the cache has no hard links
        public.cached.hardlink_to(path)
    member = f"&member={quote(address.member)}" if address.member else ""
    return f"{public.location}#sha256={sha256}{member}"


def forget(address: Address) -> None:
    """Drops a download that proved unreadable. With no hash and no length, a cut-off one cannot be told sooner."""
    if address.is_url and not address.hashes:
        address.cached.unlink(missing_ok=True)


def _wrong_hash(path: Path, address: Address) -> str | None:
    """Returns a clause that says which hash differs, or None if all match."""
    for name, expected in address.hashes.items():
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, name).hexdigest()
        if actual != expected:
            return f"has the {name} {actual}, not {expected}"
    return None


def _download(address: Address) -> Path:
    if urlsplit(address.location).scheme not in ("http", "https"):
        raise UsageError(f"Cannot download {address}: only http and https are supported.")
    write = partial(_download_checked, address)
    return _fill_once(address.cached, write, is_sound=lambda path: path.exists() and not _wrong_hash(path, address))


def _download_checked(address: Address, path: Path) -> None:
    """Downloads and checks the hashes. A server may compress what it sends, and then they are those of the content."""
    from deploykit.compiler.checkpoints.downloading import download  # a host with no network may lack `requests`

    log.info("Downloading %s.", address)
    download(address.location, path, str(address))
    if not (wrong := _wrong_hash(path, address)):
        return
    if kind_by_start(path) in _DECOMPRESSORS:
        _decompressed(path, str(address)).replace(path)
    if _wrong_hash(path, address):
        raise ModelError(f"The download of {address} {wrong}; check the address and the hash.")


def _decompressed(path: Path, name: str) -> Path:
    """Returns a decompressed copy in the cache. `name` is what messages call the file."""
    return _extracted(path, "decompressed", name, partial(_DECOMPRESSORS[kind_by_start(path)], path))


def _extracted(path: Path, part: str, name: str, open_part: Callable[[], Any]) -> Path:
    """Copies a part of a file into the cache, once."""

    def write(destination: Path) -> None:
        with open_part() as source, writing(destination.parent), destination.open("wb") as file:
            shutil.copyfileobj(source, file)

    try:
        return _fill_once(_cache_entry(f"{sha256_of(path)} {part}"), write)
    except DAMAGE as error:
        raise ModelError(f"{name} is not a whole archive or compressed file ({first_line(error)}).") from error


@contextmanager
def _opened_member(path: Path, member: str, name: str) -> Iterator[IO[bytes] | None]:
    """Opens `member` or, without one, the archive's only checkpoint.

    Links are never followed, and no member's name is ever used as a path.
    """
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


def _cache_entry(key: str) -> Path:
    return cache_dir() / "downloads" / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]


def _fill_once(entry: Path, write: Callable[[Path], None], is_sound: Callable[[Path], bool] = Path.exists) -> Path:
    """Has one process of this host `write` an entry of the cache, while the others wait. It appears only whole."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    unfinished = entry.with_suffix(".partial")
    with FileLock(entry.with_suffix(".lock")):
        if is_sound(entry):
            return entry
        try:
            write(unfinished)
            return unfinished.replace(entry)
        finally:
            unfinished.unlink(missing_ok=True)
